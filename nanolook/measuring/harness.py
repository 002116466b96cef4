"""nanolook as a model for lm-evaluation-harness (the `eval` extra)."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from lm_eval import simple_evaluate, utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager

from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.errors import UserError, first_line, require
from nanolook.measuring.scoring import block_scores
from nanolook.text.chat import PLAIN_PROMPT, ChatTemplate, has_template

MAX_GEN_TOKS = 256  # the harness's own default
_SHOWN = 40  # characters of a context, in a message
# Generation settings that have the same name in Sampling.
_SAME_NAMES = ("top_k", "top_p", "min_p", "repetition_penalty", "seed")
# Those that we do not implement, with the value at which they change nothing.
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True}


class HarnessModel(TemplateLM):
    def __init__(self, decoder: Decoder, eos: Sequence[int], max_length: int | None = None) -> None:
        super().__init__()
        if decoder.tokenizer is None:
            raise UserError("tasks need a tokenizer, and the checkpoint has none")
        self.decoder = decoder
        self.codec = decoder.tokenizer
        self.eos = eos
        self.max_length = min(max_length or decoder.runner.context, decoder.runner.context)

    @property
    def eot_token_id(self) -> int:
        require(self.eos or self.codec.eos_id is not None, "this task needs a model with an EOS")
        return self.eos[0] if self.codec.eos_id is None else self.codec.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.codec.bos_id is None else self.codec.bos_id

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        bare = add_special_tokens is False
        return self.codec.encode_bare(string) if bare else self.codec.encode(string)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        require(all(any(each.args) for each in requests), "a task has no context and no answer")
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        for texts, context, answer in requests:
            if not answer:  # its log-probability would be 0, which beats every other answer
                raise UserError(
                    f"the answer {texts[1]!r} has no token of its own after "
                    f"{texts[0][-_SHOWN:]!r}; end the task's context between two words"
                )
            require(context, "a task's context is only spaces, and the model has no BOS; drop them")
            self.codec.require_embedded(max(context + answer), self.decoder.model.config.vocab_size)
            why = f"an answer has {len(answer)} tokens, over the limit of {self.max_length}"
            require(len(answer) <= self.max_length, why)
        blocks = [(context + answer)[-self.max_length - 1 :] for _, context, answer in requests]
        order = sorted(range(len(blocks)), key=lambda i: -len(blocks[i]))  # for less padding
        by_length = [blocks[i] for i in order]
        scores = block_scores(self.decoder.runner, by_length, self.decoder.batch_size)
        results = {}
        for i, (losses, greedy) in zip(order, scores, strict=True):
            answer = slice(len(losses) - len(requests[i][2]), None)
            results[i] = -float(losses[answer].sum()), bool(greedy[answer].all())
        return [results[i] for i in range(len(blocks))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            ids = self.codec.encode(request.args[0])  # no chat template is applied to it
            windows = utils.get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            pairs = [(None, *utils.make_disjoint_window(window)) for window in windows]
            totals.append(sum(score for score, _ in self._loglikelihood_tokens(pairs)))
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        groups: dict[Sampling, list[int]] = {}
        for i, request in enumerate(requests):
            prompt, given = request.args[:2]
            if given.get("max_length"):  # it counts the prompt too, and overrides max_gen_toks
                given = given | {"max_gen_toks": given["max_length"] - len(self.tok_encode(prompt))}
            groups.setdefault(self.sampling(given), []).append(i)
        texts = {}
        for settings, members in groups.items():
            room = self.max_length - settings.max_new_tokens
            require(room > 0, f"a task's max_gen_toks leaves no room in {self.max_length} tokens")
            prompts = [self.tok_encode(requests[i].args[0])[-room:] for i in members]
            for i, done in zip(members, self.decoder.generate(prompts, settings), strict=True):
                whole = self.codec.decode(done.ids)  # the harness cuts at stop strings itself
                texts[i] = postprocess_generated_text(whole, list(settings.stop), None)
        return [texts[i] for i in range(len(requests))]

    def sampling(self, given: dict[str, Any]) -> Sampling:
        left = normalize_gen_kwargs({k: v for k, v in given.items() if v is not None}, MAX_GEN_TOKS)
        left.pop("max_length", None)
        temperature = float(left.pop("temperature", 1.0))
        settings = Sampling(
            left.pop("max_gen_toks"),
            temperature if left.pop("do_sample") else 0.0,
            stop=tuple(filter(None, left.pop("until"))),
            eos=tuple(self.eos),
            alone=True,
            **{key: left.pop(key) for key in _SAME_NAMES if key in left},
        )
        for key, value in left.items():
            require(value == _NEUTRAL.get(key), f"a task's {key} is not implemented; drop it")
        return settings


class HarnessChatModel(HarnessModel):
    """For --chat. The harness puts each context through `apply_chat_template`."""

    tokenizer_name = "nanolook"  # it names a cache of requests, which we do not use

    def __init__(self, decoder: Decoder, eos: Sequence[int], max_length: int | None = None) -> None:
        super().__init__(decoder, eos, max_length)
        self.template = ChatTemplate(self.codec)
        self.eos = self.template.ending(eos)

    def apply_chat_template(self, messages: list[Any], add_generation_prompt: bool = True) -> str:
        if add_generation_prompt:
            return self.template.render(messages)
        asked = self.template.render(messages[:-1])
        return asked + self._as_answer(asked, messages[-1]["content"])  # a task's gen_prefix

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        return super()._encode_pair(context, self._as_answer(context, continuation))

    def _as_answer(self, asked: str, text: str) -> str:
        """The plain template has a space before an answer, and the harness adds none to a chat."""
        lacks_space = asked.endswith(PLAIN_PROMPT) and not text.startswith(" ")
        return " " + text if lacks_space and not has_template(self.codec) else text

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        bare = add_special_tokens is False
        return self.codec.encode_bare(string) if bare else self.template.ids_of(string)


def run_tasks(args: Namespace, decoder: Decoder, eos: Sequence[int]) -> dict[str, Any]:
    """Each task's scores, as `eval.py --tasks` measures them."""
    manager = TaskManager(include_path=args.include_path and str(args.include_path))
    tasks = args.tasks.split(",")
    for task in tasks:
        require(task in manager.all_tasks, f"no task is called {task}; see `lm-eval ls tasks`")
    model_class = HarnessChatModel if args.chat else HarnessModel
    try:
        report = simple_evaluate(
            model_class(decoder, eos, args.block),
            tasks=tasks,
            task_manager=manager,
            limit=args.limit,
            num_fewshot=args.num_fewshot,
            apply_chat_template=args.chat,
            log_samples=False,
        )
    except ConnectionError as error:
        raise UserError(f"cannot fetch a task's data ({first_line(error)}); go online") from None
    return report["results"]
