"""A server with OpenAI's chat route, whose replies a test writes."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def text_of(request):
    content = request["messages"][0]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


@contextmanager
def judging(reply):
    """`reply` takes the prompt, and gives a text or an HTTP status. Yields the address and the requests so far."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(request | {"key": self.headers["Authorization"]})
            result = reply(text_of(request)) if self.path == "/v1/chat/completions" else 404
            is_error = isinstance(result, int)
            body = (
                {"error": self.headers["Authorization"]}
                if is_error
                else {"choices": [{"message": {"content": result}}]}
            )
            self.send_response(result if is_error else 200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
