"""`gpuwarden serve`."""

from gpuwarden_cli.config import options
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.settings import Settings
from gpuwarden_common import clock


def command(
    config: options.Config = None,
    kafka: options.Kafka = None,
    listen: options.Listen = options.SERVER_ADDRESS,
) -> None:
    """Run the server: alerts, Events, metrics, history, reclaiming and the dashboard."""
    from gpuwarden_cli.daemons.runtime import run_daemon

    settings = load_settings(config, kafka=kafka)
    run_daemon(settings, _work(settings, listen))


async def _work(settings: Settings, listen: str) -> None:
    from gpuwarden_cli.daemons.server import Server
    from gpuwarden_cli.daemons.state_folder import StateFolder
    from gpuwarden_sinks.alerts.heartbeat import Heartbeat
    from gpuwarden_sinks.fleet.view import Fleet
    from gpuwarden_sinks.incidents.publisher import IncidentPublisher
    from gpuwarden_sinks.server.kafka import KafkaReader, KafkaWriter

    fleet = Fleet(clock.now_ms)
    writer = KafkaWriter(settings.kafka, fleet)
    server = Server(settings, fleet, writer.acknowledge, from_kafka=True)
    writer.follow(server.context.store)
    reader = KafkaReader(settings.kafka, fleet, server.context.registry)
    records = server.incidents.decider.records
    publisher = IncidentPublisher(server.context, records, writer.send_incidents)
    server.services += [
        writer,
        reader,
        publisher,
        StateFolder(settings, server.history, server.context.registry),
        Heartbeat(fleet, settings.alerts.heartbeat_url),
    ]
    async with server.listening(listen, reader.not_ready):
        await server.run()
