import numpy as np


class LogitRecorder:
    """Keeps the bytes of every row of logits, by the tokens that led to it."""

    def __init__(self, llm):
        self.engine = llm._runtime.engine
        self.backend, self.engine.backend = self.engine.backend, self
        self.cancel = self.backend.cancel
        self.vocab_size = llm._runtime.model.spec.vocab_size
        self.rows = []
        # Memory that nothing has written must never reach a result.
        self.backend.cache[:] = 0xFF  # NaN in every type

    def run(self, plan, draws):
        logits = np.empty((len(draws), self.vocab_size), np.float32)
        outcomes = self.backend.run(plan, draws, logits.reshape(-1))
        places = [(s.request_id, s.position + i) for s in plan.spans for i in range(len(s.tokens))]
        for draw, row in zip(draws, logits, strict=True):
            request_id, position = places[draw.row]
            history = self.engine.jobs[request_id].request.tokens[: position + 1].tobytes()
            self.rows.append((history, row.tobytes()))
        return outcomes
