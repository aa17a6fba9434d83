"""The API's endpoints. A docstring is the endpoint's description in the OpenAPI schema."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, FastAPI, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from neuralkg_sf.server import schemas
from neuralkg_sf.server.batching import Batcher
from neuralkg_sf.server.jobs import JobQueue
from neuralkg_sf.server.service import PredictOptions, Service

_LIST_RESPONSES: dict[int | str, dict[str, Any]] = {202: {"model": schemas.Progress}}


def build_query_router(service: Service) -> APIRouter:
    """Return the endpoints that search, predict, score and explain."""
    router = APIRouter()
    predict_batcher = Batcher(service.predict_answers)
    score_batcher = Batcher(service.score_triples)
    model_slots = asyncio.Semaphore(2)  # Bounds the memory of the calls that are not batched.

    @router.post("/predict", response_model=schemas.PredictResponse)
    async def predict_answers(request: schemas.PredictRequest) -> Any:
        """List the best heads or tails of each query."""
        options = PredictOptions(*(getattr(request, name) for name in PredictOptions._fields))
        return {"answers": await predict_batcher.submit(request.queries, options)}

    @router.post("/score", response_model=schemas.ScoreResponse)
    async def score_triples(request: schemas.ScoreRequest) -> Any:
        """Score triples. A fact of the graph is scored without its own edges."""
        return {"triples": await score_batcher.submit(request.triples, None)}

    @router.post("/explain", response_model=schemas.ExplainResponse)
    async def explain_triple(request: schemas.ExplainRequest) -> Any:
        """List the paths, or the neighbouring facts, that support a triple."""
        async with model_slots:
            return await run_in_threadpool(service.explain_triple, request)

    @router.get("/facts", response_model=schemas.FactPage)
    async def list_known_facts(parameters: Annotated[schemas.FactsParameters, Query()]) -> Any:
        """List an entity's known facts, each with its probability given the other facts."""
        async with model_slots:
            return await run_in_threadpool(service.list_known_facts, parameters)

    @router.get("/graph")
    async def describe_graph() -> schemas.Graph:
        """Describe the model and the graph."""
        return service.graph

    @router.get("/search", response_model=schemas.SearchResponse)
    def search_entities(parameters: Annotated[schemas.SearchParameters, Query()]) -> Any:
        """Find entities by a part of their ID or label."""
        return {"entities": service.search_entities(parameters)}

    @router.get("/entity", response_model=schemas.Entity)
    def describe_entity(name: schemas.Name) -> Any:
        """Return an entity's ID, label, types and number of facts."""
        return service.describe_entity(name)

    return router


def build_list_router(service: Service) -> APIRouter:
    """Return the endpoints of `complete` and `audit`, which compute in the background."""
    # One entity's list takes seconds, so it does not queue behind that of the whole graph.
    queues: defaultdict[tuple[str, bool], JobQueue] = defaultdict(JobQueue)

    @asynccontextmanager
    async def cancel_jobs_on_shutdown(_app: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            for queue in queues.values():
                queue.cancel_jobs()

    router = APIRouter(lifespan=cancel_jobs_on_shutdown, responses=_LIST_RESPONSES)

    async def get_page(
        kind: Literal["complete", "audit"], parameters: schemas.ListParameters
    ) -> Any:
        key = await run_in_threadpool(service.resolve_list_key, kind, parameters)
        queue = queues[kind, key.entity is None]
        job = queue.get_job(key, partial(service.compute_list, key))
        await asyncio.wait([job.future], timeout=parameters.wait_seconds)
        if not job.future.done():
            return JSONResponse({"progress": job.progress}, 202)
        if job.future.exception():
            queue.remove_job(key)
        return await run_in_threadpool(service.select_list_page, job.future.result(), parameters)

    @router.get("/complete", response_model=schemas.FactPage)
    async def list_missing_facts(parameters: Annotated[schemas.CompleteParameters, Query()]) -> Any:
        """List the most probable missing facts, highest first."""
        return await get_page("complete", parameters)

    @router.get("/audit", response_model=schemas.FactPage)
    async def list_suspect_facts(parameters: Annotated[schemas.ListParameters, Query()]) -> Any:
        """List the least probable known facts, lowest first."""
        return await get_page("audit", parameters)

    return router


def build_decision_router(service: Service) -> APIRouter:
    """Return the endpoints that store, list and download decisions."""
    router = APIRouter()

    @router.put("/decisions", response_model=schemas.DecisionRequest)
    def store_decision(request: schemas.DecisionRequest) -> Any:
        """Accept a fact as true, reject it as false, or delete its decision."""
        return service.store_decision(request)

    @router.get("/decisions", response_model=schemas.FactPage)
    def list_decisions(parameters: Annotated[schemas.PageParameters, Query()]) -> Any:
        """List the decisions, latest first."""
        return service.list_decisions(parameters)

    @router.get("/decisions.csv", response_class=_CsvResponse)
    def download_decisions() -> Response:
        """Download all decisions, as a table that --add_facts and --negatives read."""
        headers = {"content-disposition": 'attachment; filename="decisions.csv"'}
        return _CsvResponse(service.format_decisions(), headers=headers)

    return router


class _CsvResponse(Response):
    media_type = "text/csv"
