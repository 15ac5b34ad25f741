"""Whole programs give the same numbers on Paddle and with only the import changed."""

import numpy as np
import paddle
import pytest

import oarlock as ol

pytestmark = pytest.mark.filterwarnings("ignore:::paddle")

RNG = np.random.default_rng(0)
FEATURES, TARGETS = RNG.standard_normal((12, 4), "f"), RNG.standard_normal((12, 3), "f")
WORDS, LABELS = RNG.integers(0, 4, (12, 5)), RNG.integers(0, 3, (12, 1))


def start(library, *shape, **options):
    values = np.sin(np.arange(np.prod(shape), dtype="f")).reshape(shape)
    return library.ParamAttr(initializer=library.nn.initializer.Assign(values), **options)


def classifier(library, folder):
    nn = library.nn

    class Model(nn.Layer):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(4, 6, padding_idx=0, weight_attr=start(library, 4, 6))
            linear = nn.Linear(6, 3, start(library, 6, 3, learning_rate=0.5), name="out")
            self.head = nn.Sequential(nn.ReLU(name="act"), linear)

        def forward(self, ids):
            return self.head(library.mean(self.words(ids), axis=1, name="pool"))

    @library.no_grad()
    def evaluate(model):
        model.eval()
        return nn.functional.softmax(model(library.to_tensor(WORDS))).numpy()

    model, lr, losses = Model(), library.optimizer.lr, []
    rate = lr.LinearWarmup(lr.CosineAnnealingDecay(0.05, T_max=10), 2, 0.01, 0.05)
    clip = nn.ClipGradByGlobalNorm(0.1)
    optimizer = library.optimizer.AdamW(rate, parameters=model.parameters(), grad_clip=clip)
    order = library.io.SequenceSampler(WORDS)
    for _ in range(3):
        model.train()
        for batch in library.io.BatchSampler(sampler=order, batch_size=5):
            scores = model(library.to_tensor(WORDS[batch]))
            loss = nn.functional.cross_entropy(scores, library.to_tensor(LABELS[batch]))
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            rate.step()
            losses.append(float(loss.numpy()))
    library.save(model.state_dict(), str(folder / "model.pdparams"))
    loaded = Model()
    loaded.set_dict(library.load(str(folder / "model.pdparams")))
    return [*losses, *evaluate(loaded).flat]


def static_regression(library, folder):
    static = library.static
    library.enable_static()
    try:
        main, startup = static.Program(), static.Program()
        with static.program_guard(main, startup):
            x, y = static.data(name="x", shape=[None, 4]), static.data("y", [-1, 3], "float32")
            hidden = static.nn.fc(x, 5, weight_attr=start(library, 4, 5), activation="tanh")
            guess = static.nn.fc(x=hidden, size=3, weight_attr=start(library, 5, 3), name="out")
            loss = library.nn.functional.mse_loss(guess, y, name="loss")
            decay = library.regularizer.L2Decay(0.01)
            library.optimizer.Momentum(0.1, weight_decay=decay).minimize(loss)
        executor = static.Executor("cpu")
        executor.run(startup)
        feed = {"x": FEATURES, "y": TARGETS}
        return [executor.run(main, feed=feed, fetch_list=[loss])[0] for _ in range(10)]
    finally:
        library.disable_static()


@pytest.mark.parametrize("program", [classifier, static_regression])
def test_a_program_gives_paddles_numbers(program, tmp_path):
    np.testing.assert_allclose(program(ol, tmp_path), program(paddle, tmp_path), rtol=1e-4)
