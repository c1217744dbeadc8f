"""The cache groups of a model under some settings, and how many blocks its tokens take."""

from bisect import bisect_right
from dataclasses import dataclass

from tierline.config.settings import Settings
from tierline.core.groups import CacheGroup, FullAttention, Recurrent, Window
from tierline.model.cache_layout import Tables

# By default, the states at the interval take about half the room of the keys and values between
# them, within these bounds on what a prefix may lose. Each also ends a step.
_LEAST_INTERVAL, _MOST_INTERVAL = 2048, 8192
_LONGEST_BLOCKS = 1 << 31


@dataclass(frozen=True)
class CacheGroups:
    block_tokens: int
    tables: tuple[CacheGroup, ...]  # of the attention layers
    recurrent: Recurrent | None

    @classmethod
    def of(cls, tables: Tables, settings: Settings) -> "CacheGroups":
        cache, recurrent = settings.kv_cache_config, None
        size = cache.tokens_per_block
        ahead = -(-settings.max_num_tokens // size) + 1  # a chunk may start within a block
        groups = (Window(w, size, ahead) if w else FullAttention() for w in tables.windows)
        if blocks := tables.state_blocks:
            balanced = 1 << (2 * blocks * size // len(tables.windows)).bit_length()
            default = min(max(balanced, _LEAST_INTERVAL), _MOST_INTERVAL)
            interval = max(1, (cache.mamba_state_cache_interval or default) // size) * size
            recurrent = Recurrent(blocks, size, interval, settings.speculative_config is not None)
        return cls(size, tuple(groups), recurrent)

    @property
    def state_blocks(self) -> int:
        """That a running request holds, whatever its length."""
        return self.recurrent.holds_at_most() if self.recurrent else 0

    def blocks_to_keep(self, tokens: int) -> int:
        """For every layer's whole blocks of so many tokens, beside one request's states."""
        return tokens // self.block_tokens * len(self.tables) + self.state_blocks

    def tokens_kept(self, blocks: int) -> int:
        return max(0, blocks - self.state_blocks) // len(self.tables) * self.block_tokens

    def blocks_to_run(self, tokens: int) -> int:
        """The most that a request of this length holds at once."""
        count = -(-tokens // self.block_tokens)
        return self.state_blocks + sum(group.holds_at_most(count) for group in self.tables)

    def longest_request(self, blocks: int) -> int:
        lengths = range(0, _LONGEST_BLOCKS * self.block_tokens, self.block_tokens)
        return lengths[max(1, bisect_right(lengths, blocks, key=self.blocks_to_run)) - 1]

    def __str__(self) -> str:
        """Empty for a model whose blocks each hold every layer."""
        windows = [group.tokens for group in self.tables if isinstance(group, Window)]
        parts = []
        if len(self.tables) > 1:
            parts.append(f"every {self.block_tokens} tokens take {len(self.tables)} blocks")
        parts += (
            f"a request lets go of {windows.count(window)} in every {len(self.tables)} blocks once"
            f" they are {window:,} tokens behind"
            for window in dict.fromkeys(windows)
        )
        if state := self.recurrent:
            parts.append(
                f"a recurrent state takes {state.blocks:,} blocks, a request holds up to"
                f" {'three' if state.has_spare else 'two'}, and one is saved at least every"
                f" {state.interval:,} tokens"
            )
        return "; ".join(parts)
