"""The peer of the benchmarks: transformers' generate under xgrammar's masks, or under another logits processor."""

import json

import xgrammar
from xgrammar.contrib.hf import LogitsProcessor


class XgrammarSampler:
    def __init__(self, model, tokenizer):
        self.model, self.tokenizer = model, tokenizer
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=model.config.vocab_size)
        self.compiler = xgrammar.GrammarCompiler(info)

    def sample(self, chats, schemas, budget):
        """One batch at temperature 1. Returns the ids of the prompts and of the completions."""
        grammars = [self.compiler.compile_json_schema(json.dumps(schema), any_whitespace=False) for schema in schemas]
        return self.generate(chats, LogitsProcessor(grammars), budget)

    def generate(self, chats, processor, budget):
        prompts = self.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        inputs = self.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": budget, "use_cache": True}
        output = self.model.generate(**inputs.to(self.model.device), logits_processor=[processor], **options)
        end, rows = self.tokenizer.eos_token_id, output[:, inputs["input_ids"].shape[1] :].tolist()
        return prompts, [ids[: ids.index(end) + 1] if end in ids else ids for ids in rows]
