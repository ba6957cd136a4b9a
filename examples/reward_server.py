"""Score batches on an HTTP reward server while the learner trains, with one client for all epochs.

The server runs on the loopback address, in this process, and takes 20 ms for each request. An async
stage keeps eight requests under way.

    pip install aiohttp
    python examples/reward_server.py
"""

import argparse
import asyncio
import time

import torch
from aiohttp import ClientSession, web

import rbpipe

TRUE_WEIGHTS = torch.tensor([1.0, -2.0, 0.5])
BATCH, CONCURRENCY, LATENCY = 32, 8, 0.02


class RewardServer:
    """Stands for a reward model on another machine."""

    def __init__(self) -> None:
        self.connections: set[object] = set()
        self.requests = 0
        app = web.Application()
        app.router.add_post("/score", self.score)
        self._runner = web.AppRunner(app)

    async def score(self, request: web.Request) -> web.Response:
        self.connections.add(request.transport)
        self.requests += 1
        await asyncio.sleep(LATENCY)
        return web.json_response((torch.tensor(await request.json()) @ TRUE_WEIGHTS).tolist())

    async def __aenter__(self) -> str:
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}/score"

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()


class Score:
    """The stage. Its client is made on the buffer's event loop, and lasts as long as that."""

    def __init__(self, url: str) -> None:
        self._url, self._client = url, None

    async def __call__(self, batch):
        if self._client is None:
            self._client = ClientSession(raise_for_status=True)
            self._keeper = asyncio.create_task(self._keep_client())
        async with self._client.post(self._url, json=batch["answer"].tolist()) as response:
            return batch.set("reward", torch.tensor(await response.json()))

    async def _keep_client(self) -> None:
        """Closing the buffer cancels this task, which closes the client."""
        async with self._client:
            await asyncio.Event().wait()


async def train(epochs: int, batches: int) -> None:
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    async with (server := RewardServer()) as url:
        buffer = rbpipe.ReplayBuffer(
            storage=rbpipe.LazyTensorStorage(batches * BATCH),
            sampler=rbpipe.SamplerWithoutReplacement(),
            batch_size=BATCH,
            transform=rbpipe.Stage(Score(url), concurrency=CONCURRENCY),
        )
        with buffer:
            await buffer.extend_async({"answer": torch.randn(batches * BATCH, 3)})
            for epoch in range(epochs):
                started = time.perf_counter()
                async for batch in buffer:
                    loss = (model(batch["answer"])[:, 0] - batch["reward"]).square().mean()
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                seconds = time.perf_counter() - started
                print(f"Epoch {epoch}: loss {loss.item():.6f} after {seconds:.2f} s")
    print(f"{server.requests} requests over {len(server.connections)} connections")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batches", type=int, default=64, help="in an epoch")
    options = parser.parse_args(arguments)
    asyncio.run(train(options.epochs, options.batches))


if __name__ == "__main__":
    main()
