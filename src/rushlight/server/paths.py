"""The requests whose body is JSON, by their paths."""

from __future__ import annotations

from rushlight.server.chat import Chat
from rushlight.server.completions import Continuation
from rushlight.server.records import Request
from rushlight.server.responses import Responses
from rushlight.server.search import Embeddings, Reranking

JSON_REQUESTS: dict[str, type[Request]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Continuation,
    "/v1/responses": Responses,
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Reranking,
}
