"""Three constraint engines behind one interface, for bench_constraints.py. All use the layout of json.dumps."""

import json

import numpy as np
import torch

BATCH = 256


class Engine:
    refusals = (ValueError, RuntimeError)

    def __init__(self, tokenizer):
        self.tokenizer, self.size = tokenizer, len(tokenizer)
        self.bits = torch.zeros(BATCH, (self.size + 31) // 32, dtype=torch.int32)
        self.rows = self.bits.numpy()

    def encode(self, text):
        return [*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_token_id]

    def reader(self, compiled, budget):
        state = self.start(compiled, budget)
        return lambda token: self.advance(state, token)

    def accepts(self, compiled, text):
        return all(map(self.reader(compiled, None), self.encode(text)))

    def sample_all(self, states, logits):
        self.fill_all(states)
        self.apply(logits, self.bits)
        probabilities = logits.softmax(-1)
        tokens = torch.multinomial(probabilities, 1)
        return tokens, probabilities.gather(1, tokens).log()


class Reach(Engine):
    def __init__(self, tokenizer):
        import rollout
        from rollout.backends.embedded import sampler
        from rollout.constraints import stack_masks
        from rollout.types import Sampling

        super().__init__(tokenizer)
        self.rollout, self.stack_masks, self.refusals = rollout, stack_masks, rollout.RolloutError
        self.vocabulary, self.rows = rollout.Vocabulary.from_tokenizer(tokenizer), self.rows.view(np.uint32)
        self.sampler, self.row, self.sampling = sampler.Sampler(), sampler.Row, Sampling()

    def compile(self, schema):
        return self.rollout.JsonSchema(schema).compile(self.vocabulary)

    def start(self, compiled, budget):
        return compiled.start(max(budget, compiled.min_tokens))

    def accepts(self, compiled, text):
        return compiled.accepts(text)

    def advance(self, state, token):
        try:
            state.advance(token)
        except self.refusals:
            return False
        return True

    def fill(self, state, row):
        self.rows[row] = state.mask.bits

    def advance_all(self, states, tokens):
        for state, token in zip(states, tokens, strict=True):
            state.advance(token)

    def fill_all(self, states):
        self.stack_masks(states, out=self.rows)

    def sample_all(self, states, logits):
        def select(wanted):
            return [logits[rows] if ids is None else logits[np.array(rows)[:, None], ids] for rows, ids in wanted]

        return self.sampler.draw(
            [self.row(state.mask, self.sampling, [i], 0) for i, state in enumerate(states)], select
        )


class Llguidance(Engine):
    def __init__(self, tokenizer):
        import llguidance.hf
        import llguidance.torch

        super().__init__(tokenizer)
        self.library, self.vocabulary = llguidance, llguidance.hf.from_tokenizer(tokenizer)
        self.executor, self.apply = (
            llguidance.LLExecutor(torch.get_num_threads()),
            llguidance.torch.apply_token_bitmask_inplace,
        )

    def compile(self, schema):
        layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = self.library.LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=layout)
        matcher = self.library.LLMatcher(self.vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    def start(self, compiled, budget):
        return compiled.deep_copy()

    def advance(self, state, token):
        return state.consume_token(token)

    def fill(self, state, row):
        state.unsafe_compute_mask_ptr(self.rows[row].ctypes.data, self.rows.shape[1] * 4)

    def advance_all(self, states, tokens):
        self.library.torch.consume_token_par(self.executor, list(zip(states, tokens, strict=True)))

    def fill_all(self, states):
        self.library.torch.fill_next_token_bitmask_par(self.executor, [(s, i) for i, s in enumerate(states)], self.bits)


class Xgrammar(Engine):
    def __init__(self, tokenizer):
        import xgrammar

        super().__init__(tokenizer)
        self.library, self.apply = xgrammar, xgrammar.apply_token_bitmask_inplace
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
        self.compiler = xgrammar.GrammarCompiler(info, max_threads=torch.get_num_threads())
        self.batch = xgrammar.BatchGrammarMatcher()

    def compile(self, schema):
        return self.compiler.compile_json_schema(json.dumps(schema), any_whitespace=False, strict_mode=False)

    def start(self, compiled, budget):
        return self.library.GrammarMatcher(compiled)

    def advance(self, state, token):
        return state.accept_token(token)

    def fill(self, state, row):
        state.fill_next_token_bitmask(self.bits, row)

    def advance_all(self, states, tokens):
        self.batch.batch_accept_token(states, tokens)

    def fill_all(self, states):
        self.batch.batch_fill_next_token_bitmask(states, self.bits)


ENGINES = {"reach-rollout": Reach, "llguidance": Llguidance, "xgrammar": Xgrammar}
