from contextlib import closing

import pytest

from tests.support.fake_encoders import FakeEncoder
from vidground.pipeline.extraction.engine import Engine
from vidground.pipeline.extraction.planning import plan_extraction
from vidground.pipeline.extraction.request import ExtractionRequest
from vidground.pipeline.extraction.runner import run_plan
from vidground.pipeline.features.feature_sets import create_feature_set
from vidground.storage.store import open_store


class ReusableEngine(Engine):
    """Keeps its decoder process between runs, whose start would dominate a test's time."""

    def __exit__(self, *_):
        pass

    def bind_request(self, request, feature_sets):
        self._request, self.store = request, open_store(request.store, create=True)
        for feature_set in feature_sets:
            self.store.add_feature_set(feature_set)
        return self


@pytest.fixture(scope="module")
def reusable_engine(tmp_path_factory):
    request = ExtractionRequest(
        store=tmp_path_factory.mktemp("unused"), workers=1, device="cpu", batch_size=1
    )
    encoders = {create_feature_set(e): e for e in (FakeEncoder(), FakeEncoder(frames=1))}
    with closing(ReusableEngine(request, encoders)) as engine:
        yield engine


@pytest.fixture
def run_extraction(reusable_engine, fake_encoders):
    """`vidground.extract`, for the encoders `toy:frames=2` and `toy:frames=1`."""

    def run(videos, store, encoders="toy", **options):
        request = ExtractionRequest.parse(videos=videos, store=store, encoders=encoders, **options)
        plan = plan_extraction(request)
        engine = reusable_engine.bind_request(request, plan.encoders) if plan.jobs else None
        return run_plan(request, plan, progress=False, engine=engine)

    return run
