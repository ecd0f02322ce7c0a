"""`gpuwarden serve`."""

from gpuwarden_cli import options
from gpuwarden_cli.settings import Settings
from gpuwarden_cli.settings_loader import load_settings
from gpuwarden_schemas._internal import clock


def command(
    config: options.Config = None,
    kafka: options.Kafka = None,
    listen: options.Listen = options.SERVER_ADDRESS,
) -> None:
    """Run the server: alerts, Events, metrics, history, reclaiming and the dashboard."""
    from gpuwarden_cli.daemon import run_daemon

    settings = load_settings(config, kafka=kafka)
    run_daemon(settings, _work(settings, listen))


async def _work(settings: Settings, listen: str) -> None:
    from gpuwarden_cli.wiring import Server
    from gpuwarden_sinks.fleet import Fleet
    from gpuwarden_sinks.kafka_parts import KafkaReader, KafkaWriter

    fleet = Fleet(clock.now_ms)
    writer = KafkaWriter(settings.kafka, fleet)
    server = Server(settings, fleet, writer.acknowledge, from_kafka=True)
    reader = KafkaReader(settings.kafka, fleet, writer, server.context.registry)
    server.parts += [writer, reader]
    async with server.listening(listen, reader.not_ready):
        await server.run()
