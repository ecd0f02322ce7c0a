"""`gpuwarden stream`."""

from gpuwarden_cli.config import options
from gpuwarden_cli.config.loader import load_settings


def command(
    config: options.Config = None,
    kafka: options.Kafka = None,
    listen: options.Listen = options.STREAM_ADDRESS,
) -> None:
    """Run a stream worker, which turns telemetry into state, findings and usage."""
    from gpuwarden_cli.daemons.runtime import new_registry, run_daemon, serving
    from gpuwarden_stream.worker.worker import Worker

    settings = load_settings(config, kafka=kafka)

    async def main() -> None:
        registry = new_registry()
        worker = Worker(settings.kafka, settings.stream, settings.rules, registry)
        async with serving(listen, registry, worker.not_ready):
            await worker.run()

    run_daemon(settings, main())
