"""Asynchronous GRPO: a tiny transformer learns to sort digits from a reward alone.

Producers write answers as a slow judge scores them, while Lightning trains on whole groups that
are not too stale. Kill it and run it again: it goes on with the groups that its checkpoint held.
"""

import argparse
import asyncio
import copy
import random
import secrets
import threading
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

import rbpipe

DIGITS, LONGEST, WIDTH = 10, 4, 64
GROUP, GROUPS_PER_BATCH, MOST_LAG, PRODUCERS = 8, 32, 4, 2


class Transformer(nn.Module):
    """It reads the digits and a separator, and goes on with as many digits."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(DIGITS + 1, WIDTH), nn.Embedding(2 * LONGEST, WIDTH)
        layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 2 * WIDTH, 0, batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), False)
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, tokens):
        """The log-probabilities of the digit after each token."""
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        hidden = self.layers(
            self.tokens(tokens) + self.places.weight[:length], mask, is_causal=True
        )
        return self.head(hidden).log_softmax(-1)

    @torch.no_grad()
    def answer(self, digits, greedy=False):
        """Whole sequences, and for each token after the first its log-probability."""
        tokens = torch.cat([digits, torch.full((len(digits), 1), DIGITS)], dim=1)
        logp = torch.zeros(digits.shape)
        for _ in range(digits.shape[1]):
            digit_logp = self(tokens)[:, -1]
            chosen = digit_logp.argmax(1, True) if greedy else digit_logp.exp().multinomial(1)
            tokens = torch.cat([tokens, chosen], 1)
            logp = torch.cat([logp, digit_logp.gather(1, chosen)], 1)
        return tokens, logp


def right_places(tokens):
    length = tokens.shape[1] // 2
    return tokens[:, length + 1 :] == tokens[:, :length].sort().values


def accuracy(policy):
    """The share of new prompts whose answer is right in every place."""
    prompts = (torch.randint(DIGITS, (500, length)) for length in range(2, LONGEST + 1))
    answers = (policy.answer(digits, greedy=True)[0] for digits in prompts)
    return torch.cat([right_places(tokens).all(1) for tokens in answers]).float().mean().item()


async def judge(tokens):
    """Stands for a reward model or a sandbox, whose answers come back in any order."""
    await asyncio.sleep(random.uniform(0, 0.02))
    return right_places(tokens).float().mean(1)


async def produce(learner, buffer):
    async def score_and_store(rows):
        await buffer.extend_async(rows | {"reward": await judge(rows["tokens"])})

    while True:
        version, policy = learner.published
        prompts = GROUPS_PER_BATCH // 2
        digits = torch.randint(DIGITS, (prompts, random.randint(2, LONGEST)))
        tokens, logp = await asyncio.to_thread(policy.answer, digits.repeat(GROUP, 1))
        # No seed decides a group's name, or a resumed run would use the same ones again.
        shared = {"group": secrets.randbits(62) + torch.arange(prompts)}
        shared["policy_version"] = torch.full((prompts,), version)
        # A group's answers reach the buffer in two writes, in either order.
        halves = zip(tokens.chunk(2), logp.chunk(2), strict=True)
        shared = {key: values.repeat(GROUP // 2) for key, values in shared.items()}
        await asyncio.gather(
            *(score_and_store(shared | {"tokens": t, "logp": p}) for t, p in halves)
        )


async def run_producers(learner, buffer):
    try:
        await asyncio.gather(*(produce(learner, buffer) for _ in range(PRODUCERS)))
    except rbpipe.BufferFinished:
        pass
    finally:
        buffer.finish()  # if a producer has failed, the learner must not wait for ever


class GRPO(LightningModule):
    def __init__(self, buffer):
        super().__init__()
        self.policy, self.buffer = Transformer(), buffer

    def publish(self):
        self.published = self.global_step, copy.deepcopy(self.policy)
        self.buffer.version = self.global_step

    def on_train_start(self):
        self.publish()  # by now, a resume has restored the buffer
        self.producers = threading.Thread(
            target=asyncio.run, args=[run_producers(self, self.buffer)]
        )
        self.producers.start()

    def training_step(self, batch):
        reward = batch["reward"]  # [groups, size]
        advantage = (reward - reward.mean(1, True)) / (reward.std(1, keepdim=True) + 1e-3)
        rows = batch.flatten()
        tokens, lengths = rows["tokens"], (~rows["logp_is_pad"]).sum(1, True)
        is_answer = (torch.arange(tokens.shape[1] - 1) >= lengths // 2) & ~rows["logp_is_pad"]
        digit_logp = self.policy(tokens[:, :-1])
        logp = digit_logp.gather(2, tokens[:, 1:, None].clamp(max=DIGITS - 1))[..., 0]
        ratio, advantage = (logp - rows["logp"]).exp(), advantage.view(-1, 1)
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)
        entropy = -(digit_logp.exp() * digit_logp).sum(-1)
        self.log("reward", reward.mean(), prog_bar=True, batch_size=len(rows))
        return -(gain + 0.05 * entropy)[is_answer].mean()

    def on_train_batch_end(self, *_):
        self.publish()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def new_buffer():
    rows = GROUP * GROUPS_PER_BATCH
    return rbpipe.ReplayBuffer(
        storage=rbpipe.LazyTensorStorage(2 * rows, ragged=["tokens", "logp"]),
        sampler=rbpipe.GroupSampler("group", GROUP, queue=True),
        retention=rbpipe.MaxStaleness(MOST_LAG),
        batch_size=rows,
        prefetch=1,
    )


def main(argv=None, callbacks=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/async_grpo"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--brief", action="store_true", help="30 steps, and not 1,500")
    arguments = parser.parse_args(argv)
    seed_everything(arguments.seed, verbose=False)
    torch.set_num_threads(1)  # the learner has one core, and the producers another

    steps, last = 30 if arguments.brief else 1500, arguments.out / "last.ckpt"
    learner = GRPO(buffer := new_buffer())
    before = accuracy(learner.policy)
    saving = ModelCheckpoint(
        arguments.out, "last", every_n_train_steps=steps // 10, enable_version_counter=False
    )
    trainer = Trainer(
        accelerator="cpu",
        max_steps=steps,
        gradient_clip_val=1,
        logger=CSVLogger(arguments.out, "logs"),
        callbacks=[saving, *callbacks],
    )
    try:
        trainer.fit(
            learner, rbpipe.ReplayDataModule(buffer), ckpt_path=last if last.exists() else None
        )
    finally:
        buffer.finish()
    stats = buffer.stats()
    print(f"Sorted correctly: {accuracy(learner.policy):.3f}, from {before:.3f} untrained")
    print(
        f"{stats['sampled']:,} rows trained on, {stats['dropped/MaxStaleness']:,} dropped as stale"
    )


if __name__ == "__main__":
    main()
