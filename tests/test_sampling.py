import itertools
from collections import Counter

import pytest
import torch
import transformers
from helpers import naive_logits, tiny_model

from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.sampler import Sampler
from nanolook.kernels.top_k import top_k as top_tokens
from nanolook.lookahead import Lookahead
from nanolook.tree import Tree

PROMPT, LENGTH, DRAWS = [0, 1, 2, 2, 1, 0, 0, 2, 1, 1, 2, 0, 1], 4, 1500


@pytest.mark.parametrize("seed", range(10))
def test_settings_mean_what_they_do_in_transformers(seed):
    torch.manual_seed(seed)
    logits, text, path = 3 * torch.randn(1, 50), torch.randint(50, (12,)).tolist(), [7, 8]
    temperature, top_k, top_p, penalty = (
        0.5 + seed / 5,
        3 + 4 * seed,
        0.5 + seed / 21,
        0.8 + seed / 9,
    )
    expected = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
        ]
    )(torch.tensor([text + path]), logits.clone())
    sampler = Sampler(Sampling(1, temperature, top_k, top_p, penalty), text)
    torch.testing.assert_close(sampler.process(logits, [path]).softmax(1), expected.softmax(1))


def chi_square_excess():
    """In standard deviations: how badly sampled sequences fit the model's exact probabilities."""
    model = tiny_model(vocab_size=3, num_hidden_layers=1, initializer_range=0.08)
    decoder = Decoder(model, drafter=Lookahead(2, 3, 2), batch_size=100)
    done = decoder.generate([PROMPT] * DRAWS, Sampling(LENGTH, temperature=1.0))
    assert sum(each.steps for each in done) < 0.85 * DRAWS * (LENGTH - 1)  # guesses were accepted
    counts, total = Counter(tuple(each.ids) for each in done), 0.0
    for ids in itertools.product(range(3), repeat=LENGTH):
        chances = naive_logits(model, [*PROMPT, *ids[:-1]])[-LENGTH:].softmax(1)
        expected = DRAWS * float(chances[range(LENGTH), ids].prod())
        total += (counts[ids] - expected) ** 2 / expected
    freedom = 3**LENGTH - 1
    return (total - freedom) / (2 * freedom) ** 0.5


def test_sampled_sequences_have_the_models_distribution():
    assert chi_square_excess() < 3


def test_that_check_fails_for_a_verifier_that_favours_guesses(monkeypatch):
    walk, turn = Tree.walk, itertools.count()

    def biased(tree, choose):
        def lenient(node):
            guesses = list(tree.candidates[node])
            return guesses[0] if guesses and next(turn) % 4 == 0 else choose(node)

        return walk(tree, lenient)

    monkeypatch.setattr(Tree, "walk", biased)
    assert chi_square_excess() > 6


@pytest.mark.parametrize("vocabulary", [5, 1000, 128 * 100])
def test_top_k_by_blocks_is_torchs(vocabulary):
    torch.manual_seed(0)
    logits = torch.randn(2, 3, vocabulary)
    tokens, probs = top_tokens(logits, 8)
    expected = logits.topk(min(8, vocabulary))
    assert torch.equal(tokens, expected.indices)
    torch.testing.assert_close(probs, expected.values.softmax(-1))
