"""The loop of an episode with an environment or tools: answer, act, observe."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from vl_lightning.console import printable, say
from vl_lightning.data.encoding import without_thinking
from vl_lightning.data.row import Row, Turn
from vl_lightning.data.tool_calls import ToolCall
from vl_lightning.data.transcript import Ending
from vl_lightning.errors import RowError, did_you_mean, require
from vl_lightning.rewards.finding import Named, find
from vl_lightning.rollouts.environment import Environments, GivenEnvironment
from vl_lightning.rollouts.episode import Episode
from vl_lightning.rollouts.seeding import GlobalGenerators, Habit
from vl_lightning.rollouts.session import Broken, Session
from vl_lightning.rollouts.tools import BUILT_IN, Tool
from vl_lightning.rollouts.worker import Overdue

USUAL_TURNS = 8
USUAL_TIMEOUT = 120.0


class Agent:
    def __init__(
        self,
        environment: GivenEnvironment | None,
        tools: Sequence[Named],
        max_turns: int,
        timeout: float,
        key: str = "model.objective.tools",
    ) -> None:
        require(isinstance(tools, list | tuple), f"{key} must be a list, such as [zoom, my_module.search].")
        require(isinstance(max_turns, int) and max_turns > 0, f"max_turns is {max_turns}; it must be 1 or more.")
        self.environments = None if environment is None else Environments(environment)
        found = [_found(tool, key) for tool in tools]
        self.tools = [Tool(function, name, key) for function, name, _ in found]
        self.stored_tools = [stored for _, _, stored in found]
        offered = [*self.tools, *(self.environments.tools if self.environments else ())]
        self.names = [tool.name for tool in offered]
        self.schemas = {tool.name: tool.schema for tool in offered}
        twice = [name for name in self.names if self.names.count(name) > 1]
        require(not twice, f"{key}: two tools are named {''.join(twice[:1])}. Rename one.")
        self.max_turns = max_turns
        self.timeout = timeout
        self._habit = Habit()

    def require_usable(self, row: Row) -> None:
        """The model is offered the run's tools. A row may list some of them, but no others."""
        listed = [str(tool.get("function", tool).get("name")) for tool in row.tools]
        if self.names and (lacking := [name for name in listed if name not in self.names]):
            detail = f"the row offers the tool {lacking[0]}, and the run has {', '.join(self.names)}"
            raise RowError("tool not given", detail, "Add it to model.objective.tools, or add `ignore: [tools]`.")

    def with_tools(self, row: Row) -> Row:
        self.require_usable(row)
        return replace(row, tools=tuple(self.schemas.values()) or row.tools)

    @property
    def sees_originals(self) -> list[str]:
        """The parts that are given the row's own images, by name."""
        names = [f"The tool {tool.name}" for tool in self.tools if tool.wants]
        if self.environments and {"image", "images"}.intersection(self.environments.reset.names):
            names.append("The environment")
        return names

    @contextmanager
    def playing(self) -> Iterator[None]:
        """For a step's episodes. Their environments stay open until it ends, for the rewards to look at."""
        self._sessions: list[Session] = []
        self._generators = GlobalGenerators(self._habit)
        try:
            yield
        finally:
            closing = [future for session in self._sessions if (future := session.close())]
            del self._sessions, self._generators
            closed, late = wait(closing, self.timeout)
            if error := next(filter(None, (future.exception() for future in closed)), None):
                say(printable(f"An environment's close failed ({type(error).__name__}: {error})."))
            if late:
                say(f"{len(late):,} environment(s) did not close within {self.timeout:g} seconds.")

    async def play(self, episode: Episode) -> None:
        session = Session(episode, self.tools, self.timeout)
        self._sessions.append(session)
        transcript = episode.transcript
        with _noting_failure(episode):
            transcript.ending = await self._turns(episode, session)
        if not episode.answers:
            return
        if self._calls(episode):  # a metric would take a call's numbers for the answer
            episode.answers[-1] = episode.answers[-1]._replace(text="")
        environments = self.environments
        with _noting_failure(episode):
            if environments and environments.steps and transcript.ending in ("cut", "length"):
                played = len(episode.answers) - episode.answers[-1].truncated
                await session.forfeit(self.max_turns - played)
            elif environments and not environments.steps and environments.gives_reward and transcript.ending != "error":
                await session.take_reward()

    def _calls(self, episode: Episode) -> list[ToolCall]:
        """Those of its last answer."""
        return episode.call_format.calls_in(without_thinking(episode.last_written), self.schemas) if self.names else []

    async def _turns(self, episode: Episode, session: Session) -> Ending:
        opening = await session.reset(self.environments, self._generators) if self.environments else ()
        if not opening and not any(turn.parts for turn in episode.exchange.turns):
            raise Broken("the row has no question, and the environment's reset returns none. Name it in data.prompt")
        if not episode.begin(opening, list(self.schemas.values())):
            tokens = len(episode.prompt.input_ids)
            raise Broken(
                f"with the tools and the first observation its prompt has {tokens:,} tokens, which leaves no room "
                "within data.max_length"
            )
        transcript = episode.transcript
        for turn in range(1, self.max_turns + 1):
            answer = await episode.answer()
            if answer.truncated:
                return transcript.ending
            if calls := self._calls(episode):
                written = tuple({"name": call.name, "arguments": call.arguments} for call in calls)
                transcript.turns[-1] = replace(transcript.turns[-1], tool_calls=written)
                if turn == self.max_turns:  # nothing would read their results
                    break
                told = [await session.call(call) for call in calls]
            elif self.environments and self.environments.steps:
                observation, is_done = await session.step(without_thinking(answer.text))
                if is_done:
                    return "done"
                told = [Turn("user", observation)]
            else:
                return "answered"
            if turn < self.max_turns and not episode.add(told):
                return "length"
        return "max_turns"


@contextmanager
def _noting_failure(episode: Episode) -> Iterator[None]:
    """Raised, it would end one rank and leave the others waiting."""
    try:
        yield
    except (Overdue, Broken, RowError) as error:
        episode.transcript.ending = "timeout" if isinstance(error, Overdue) else "error"
        episode.transcript.failure = str(error).rstrip(".")


def _found(tool: Named, key: str) -> tuple[Callable[..., Any], str, str | dict[str, Any]]:
    """The function, its name, and how a run's files name it."""
    for name, function in BUILT_IN.items():
        if tool == name or tool is function:
            return function, name, name
    require(
        not isinstance(tool, str) or "." in tool or ":" in tool,
        f"{key}: no tool is named {tool!r}.{did_you_mean(str(tool), BUILT_IN)} Give zoom, or a function's import path.",
    )
    return find(tool, key)
