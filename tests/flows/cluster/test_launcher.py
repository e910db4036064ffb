import httpx
import pytest
from distributed import Client, Security

from vidground.flows.cluster.launcher import open_cluster
from vidground.flows.cluster.specs import LocalClusterSpec


def test_local_cluster_requires_its_tls_key_and_has_no_http_routes():
    with open_cluster(LocalClusterSpec(workers=1), "cpu", 1) as cluster:
        scheduler = cluster.client.cluster.scheduler
        security = cluster.client.security
        other_key = Security.temporary()
        other_key.tls_ca_file = security.tls_ca_file  # so that only the scheduler can reject
        with pytest.raises(OSError, match=r"(?i)connect|closed"):
            Client(scheduler.address, security=other_key, timeout=0.5, set_as_default=False)
        worker_ports = cluster.client.run(lambda dask_worker: dask_worker.http_server.port)
        for port in [scheduler.http_server.port, *worker_ports.values()]:
            sitemap = httpx.get(f"http://127.0.0.1:{port}/sitemap.json", trust_env=False).json()
            assert sitemap == {"paths": ["/sitemap.json"]}
