"""How long the scheduler waits for the extender."""

import json
import time
import urllib.request

from bench.meters import percentile

_CALLS = 100


def latencies(server, node_names):
    """Return the milliseconds for a 1-GPU pod and 1,000 nodes, by verb."""
    container = {"name": "main", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    times, opinions = {"filter": [], "prioritize": []}, set()
    for call in range(_CALLS):
        metadata = {"name": f"pod-{call}", "namespace": "bench", "uid": str(call)}
        pod = {"metadata": metadata, "spec": {"containers": [container]}}
        body = json.dumps({"Pod": pod, "NodeNames": node_names[:1000]}).encode()
        for verb, spans in times.items():
            started = time.perf_counter()
            answer = opener.open(f"{server.url}/extender/v1/{verb}", body).read()
            spans.append((time.perf_counter() - started) * 1000)
        opinions |= {host["Score"] for host in json.loads(answer)}
    assert len(opinions) > 1, "the extender had no opinion, so it did no work"
    return {
        verb: {f"p{p}": round(percentile(spans, p), 1) for p in (50, 99)}
        for verb, spans in times.items()
    }
