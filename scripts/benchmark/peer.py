"""Trains with one peer, at its best settings: `python peer.py NAME`, in its environment and beside a job.json."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from meter import Meter
from transformers import TrainerCallback


class TransformersMeter(TrainerCallback):
    def __init__(self, package: str) -> None:
        self.meter = Meter(package)

    def on_train_begin(self, *_: Any, model: torch.nn.Module, **__: Any) -> None:
        self.meter.begin(model)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.meter.start_step()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.meter.end_step()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" in logs:
            self.meter.record["losses"].append(float(logs["loss"]))

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.meter.save()


def training_arguments(job: SimpleNamespace) -> dict[str, Any]:
    return {
        "output_dir": "output",
        "per_device_train_batch_size": job.micro_batch,
        "gradient_accumulation_steps": job.batch_size // job.micro_batch,
        "num_train_epochs": job.epochs,
        "optim": "adamw_torch_fused",
        "learning_rate": 1e-4,
        "weight_decay": 0.0,
        "max_grad_norm": 0.0,
        "gradient_checkpointing": job.recompute,
        "use_cpu": job.device == "cpu",
        "bf16": job.dtype == "bfloat16",
        "fp16": False,
        "dataloader_num_workers": job.workers,
        "dataloader_persistent_workers": job.workers > 0,
        "torch_compile": job.compile,
        "logging_steps": 1,
        "report_to": "none",
    }


def read_clip(path: str) -> tuple[torch.Tensor, dict[str, Any]]:
    """All frames, as (time, channel, height, width). For the peers whose own decoder needs a system FFmpeg."""
    import av

    with av.open(path) as container:
        frames = [torch.from_numpy(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
        fps = float(container.streams.video[0].average_rate or 0)
    metadata = {"fps": fps, "total_num_frames": len(frames), "frames_indices": list(range(len(frames)))}
    return torch.stack(frames).permute(0, 3, 1, 2), metadata


def ms_swift(job: SimpleNamespace) -> None:
    os.environ |= {"USE_HF": "1", "FORCE_QWENVL_VIDEO_READER": "pyav", "VIDEO_MIN_TOKEN_NUM": "4"}
    from qwen_vl_utils.vision_process import VIDEO_READER_BACKENDS
    from swift.arguments import SftArguments
    from swift.callbacks import callbacks_map
    from swift.pipelines import sft_main
    from transformers import Qwen3VLProcessor

    # This transformers version leaves a stray pair of vision markers around a clip. Those of the others do not.
    process = Qwen3VLProcessor.__call__
    Qwen3VLProcessor.__call__ = lambda self, text, **options: process(
        self, text=[line.removeprefix("<|vision_start|>").removesuffix("<|vision_end|>") for line in text], **options
    )
    VIDEO_READER_BACKENDS["pyav"] = lambda part: (*read_clip(part["video"]), job.fps)
    callbacks_map["meter"] = lambda *_: TransformersMeter("ms-swift")
    arguments = SftArguments(
        **training_arguments(job),
        model=job.model,
        model_type=job.family,
        template="qwen3_vl",
        torch_dtype=job.dtype,
        attn_impl="sdpa",
        check_model=False,
        dataset=[job.data],
        dataset_shuffle=False,
        train_dataloader_shuffle=False,
        max_length=8192,
        tuner_type="lora",
        lora_rank=job.lora_rank,
        lora_alpha=job.lora_alpha,
        lora_dropout=0.0,
        target_modules=job.lora_targets,
        use_logits_to_keep=True,
        callbacks=["meter"],
    )
    sft_main(arguments)


def llama_factory(job: SimpleNamespace) -> None:
    from llamafactory.train.tuner import run_exp

    columns = {"messages": "messages", f"{job.media}s": f"{job.media}s"}
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    source = {"file_name": job.data, "formatting": "sharegpt", "columns": columns, "tags": tags}
    Path("dataset_info.json").write_text(json.dumps({"rows": source}))
    arguments = training_arguments(job) | {
        "stage": "sft",
        "do_train": True,
        "model_name_or_path": job.model,
        "template": "qwen3_vl_nothink",
        "flash_attn": "sdpa",
        "dataset": "rows",
        "dataset_dir": ".",
        "disable_shuffling": True,
        "cutoff_len": 8192,
        "image_max_pixels": 2**24,
        "video_max_pixels": job.frame_pixels,
        "video_fps": job.fps,
        "finetuning_type": "lora",
        "lora_rank": job.lora_rank,
        "lora_alpha": job.lora_alpha,
        "lora_dropout": 0.0,
        "lora_target": ",".join(job.lora_targets),
        "disable_gradient_checkpointing": not job.recompute,
    }
    run_exp(arguments, callbacks=[TransformersMeter("llamafactory")])


def trl(job: SimpleNamespace) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoProcessor
    from trl import SFTConfig, SFTTrainer
    from trl.trainer import utils

    # TRL skips unlabelled logits only where Triton runs. This turns that on everywhere; its kernels still fall back.
    utils._use_triton = lambda device: True
    processor = AutoProcessor.from_pretrained(job.model)
    rows = []
    for record in map(json.loads, Path(job.data).read_text().splitlines()):
        question, answer = record["messages"]
        question["content"] = question["content"].removeprefix(f"<{job.media}>")
        rows.append({"prompt": [question], "completion": [answer], "images": record[f"{job.media}s"]})

    def collate_clips(batch: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        """TRL has no collator for video. All rows are of one length."""
        clips, metadata = zip(*(read_clip(row["images"][0]) for row in batch), strict=True)
        texts = []
        for row in batch:
            parts = [{"type": "video"}, {"type": "text", "text": row["prompt"][0]["content"]}]
            texts.append(processor.apply_chat_template([{"role": "user", "content": parts}, *row["completion"]]))
        inputs = processor(
            text=texts, videos=list(clips), video_metadata=list(metadata), do_sample_frames=False, return_tensors="pt"
        )
        inputs["labels"] = inputs["input_ids"].clone()
        inputs["labels"][:, : -job.labels] = -100
        return dict(inputs)

    SFTTrainer(
        job.model,
        SFTConfig(
            **training_arguments(job),
            model_init_kwargs={"dtype": job.dtype, "attn_implementation": "sdpa"},
            max_length=None,
            train_sampling_strategy="sequential",
        ),
        data_collator=collate_clips if job.media == "video" else None,
        train_dataset=Dataset.from_list(rows),
        processing_class=processor,
        peft_config=LoraConfig(r=job.lora_rank, lora_alpha=job.lora_alpha, target_modules=job.lora_targets),
        callbacks=[TransformersMeter("trl")],
    ).train()


if __name__ == "__main__":
    train = {"ms-swift": ms_swift, "trl": trl, "llama-factory": llama_factory}[sys.argv[1]]
    train(SimpleNamespace(**json.loads(Path("job.json").read_text())))
