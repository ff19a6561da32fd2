"""The kinds of request, by their paths."""

from __future__ import annotations

from rushlight.server.chat import Chat
from rushlight.server.completions import Continuation
from rushlight.server.records import Request
from rushlight.server.responses import Responses
from rushlight.server.search import Embeddings, Reranking
from rushlight.server.transcriptions import Transcription, Translation

JSON_REQUESTS: dict[str, type[Request]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Continuation,
    "/v1/responses": Responses,
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Reranking,
}
FORM_REQUESTS: dict[str, type[Request]] = {
    "/v1/audio/transcriptions": Transcription,
    "/v1/audio/translations": Translation,
}
