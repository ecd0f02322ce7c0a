import subprocess

from aiokafka import AIOKafkaConsumer

from gpuwarden_schemas import DEMAND, TELEMETRY, KafkaSettings, NodeFacts
from tests.node.helpers import create_topics
from tests.support.manifests import gpu_pod
from tests.support.processes import GPUWARDEN, eventually_async, free_port


async def test_facts_and_demand_reach_kafka(
    kafka, topic_prefix, kubernetes, namespace, add_node, daemon
):
    node = add_node(gpus=1, annotations={"gpuwarden.io/price-usd-per-hour": "0.526"})
    kubernetes.client.create(gpu_pod("large", namespace, gpus=2))
    topics = {topic.name(topic_prefix): topic for topic in (TELEMETRY, DEMAND)}
    await create_topics(KafkaSettings(bootstrap=kafka.bootstrap, prefix=topic_prefix))
    env = {
        "GPUWARDEN_KUBERNETES__KUBECONFIG": str(kubernetes.kubeconfig),
        "GPUWARDEN_KAFKA__PREFIX": topic_prefix,
    }
    agent = daemon("cluster-agent", "--kafka", kafka.bootstrap, env=env)
    prices, waiting = {}, set()

    async def both_arrived():
        for records in (await consumer.getmany(timeout_ms=500)).values():
            for message in (topics[record.topic].decode(record.value) for record in records):
                if isinstance(message, NodeFacts):
                    prices[message.node] = message.price_usd_per_hour
                else:
                    waiting.update(request.workload.key for request in message.requests)
        return prices.get(node) == 0.526 and f"{namespace}/Pod/large" in waiting

    options = {"bootstrap_servers": kafka.bootstrap, "auto_offset_reset": "earliest"}
    async with AIOKafkaConsumer(*topics, **options) as consumer:
        await eventually_async(both_arrived, timeout=60)
    assert "gpuwarden_scheduler_up 1.0" in agent.get("/metrics").text
    assert agent.stop() == 0, agent.log
    assert "WARNING" not in agent.log


def test_with_no_scheduler_it_says_what_to_do(tmp_path):
    arguments = [GPUWARDEN, "cluster-agent", "--kafka", f"127.0.0.1:{free_port()}"]
    env = {"PATH": str(tmp_path)}
    done = subprocess.run(arguments, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "Found neither Kubernetes nor Slurm" in done.stderr
