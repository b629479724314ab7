"""The command that runs the service."""

from typing import Annotated

from typer import Option

from sdoh_ray.cli import options as o


def serve(
    model: o.Model = "starter",
    host: Annotated[str, Option(help="Any but a loopback address needs SDOH_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="The HTTP port.")] = 8000,
    address: o.Address = None,
) -> None:
    """Serve a model over HTTP, with a page to try it on. Ctrl-C stops it."""
    import time

    from sdoh_ray.cli import display
    from sdoh_ray.loading import load
    from sdoh_ray.serving.run import serving

    cascade = load(model)
    display.note("Starting")
    with serving(cascade, host, port, address) as url:
        try:
            display.say(f"Serving {model} ({cascade.fingerprint}) at {url}, with API docs at {url}/docs")
            while True:
                time.sleep(1)
        except KeyboardInterrupt:
            display.note("Stopping once the requests in flight are answered")
