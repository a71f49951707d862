"""The API. It keeps nothing in memory, so any number of copies may run, and any may be killed."""

import logging
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Path
from fastapi.sse import EventSourceResponse, ServerSentEvent

from examples.agent_service.agent import review
from funcgraph_dist import Command, Run, ThreadBusyError

app = FastAPI(title="Document reviews")
logger = logging.getLogger(__name__)

Name = Annotated[str, Path(max_length=200)]


def thread(name: str) -> dict[str, Any]:
    return {"configurable": {"thread_id": f"review-{name}"}}


async def find_run(name: Name) -> Run:
    try:
        return await review.aattach(thread(name))
    except LookupError:
        raise HTTPException(404, "There is no such review. Start it with PUT.") from None


Found = Annotated[Run, Depends(find_run)]


@app.put("/reviews/{name}", status_code=202)
async def start(name: Name, documents: Annotated[dict[str, str], Body(min_length=1, max_length=100)]) -> dict[str, str]:
    """Start a review. Repeating the request starts nothing new."""
    run = await review.astart(documents, thread(name), idempotency_key="start")
    return {"run": run.id}


@app.get("/reviews/{name}")
async def status(run: Found) -> dict[str, Any]:
    now = await run.astatus()
    return {"status": now, "result": await run.aresult() if now == "done" else None}


@app.post("/reviews/{name}/approval", status_code=202)
async def approve(name: Name, run: Found, approved: Annotated[bool, Body(embed=True)]) -> dict[str, str]:
    try:
        await review.astart(Command(resume=approved), thread(name))
    except (ThreadBusyError, ValueError):
        raise HTTPException(409, "The review is not waiting for approval.") from None
    return {"run": run.id}


@app.get("/reviews/{name}/events", response_class=EventSourceResponse)
async def events(run: Found, last_event_id: Annotated[str | None, Header()] = None) -> AsyncIterator[ServerSentEvent]:
    """Follow a review until it pauses or ends. Each event's id is its cursor, so Last-Event-ID rejoins."""
    try:
        async for cursor, mode, data, _ in run.astream(["custom", "messages", "values"], after=last_event_id):
            if mode == "custom":
                yield ServerSentEvent(id=cursor, event="begin", data=data)
            elif mode == "messages":
                chunk, metadata = data
                token = {"document": metadata["document"], "text": str(chunk.text)}
                yield ServerSentEvent(id=cursor, event="token", data=token)
            elif "__interrupt__" in data:
                yield ServerSentEvent(id=cursor, event="approval", data=data["__interrupt__"][0].value)
            else:
                yield ServerSentEvent(id=cursor, event="done", data=data)
    except Exception as error:
        # The status line has gone already. A provider's message may hold secrets, so only the log gets it.
        logger.exception("The stream of run %s failed.", run.id)
        yield ServerSentEvent(event="failed", data={"error": type(error).__name__})
