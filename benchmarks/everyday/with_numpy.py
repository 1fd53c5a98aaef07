"""Twelve programs as people write them in NumPy, and their inputs."""

import numpy as np

EAST = np.array([0, 0, 1, 1, 1, 0, -1, -1, -1])
NORTH = np.array([0, 1, 1, 0, -1, -1, -1, 0, 1])
SHARES = np.array([16, 4, 1, 4, 1, 4, 1, 4, 1]) / 36
OPPOSITE = np.array([0, 5, 6, 7, 8, 1, 2, 3, 4])


def lattice_boltzmann(f, wall):
    for _ in range(20):
        for i in range(9):
            f[:, :, i] = np.roll(np.roll(f[:, :, i], EAST[i], axis=1), NORTH[i], axis=0)
        bounced = f[wall, :][:, OPPOSITE]
        density = f.sum(axis=2)
        u, v = (f * EAST).sum(axis=2) / density, (f * NORTH).sum(axis=2) / density
        calm = np.zeros(f.shape)
        for i in range(9):
            along = EAST[i] * u + NORTH[i] * v
            calm[:, :, i] = (
                density * SHARES[i] * (1 + 3 * along + 4.5 * along**2 - 1.5 * (u**2 + v**2))
            )
        f += (calm - f) / 0.6
        f[wall, :] = bounced
    return f


def mixture(x, means):
    spreads, weights = np.ones(means.shape), np.ones(len(means)) / len(means)
    for _ in range(10):
        squares = ((x[:, None, :] - means) ** 2 / spreads).sum(axis=2)
        logs = np.log(weights) - 0.5 * (squares + np.log(spreads).sum(axis=1))
        shares = np.exp(logs - logs.max(axis=1, keepdims=True))
        shares /= shares.sum(axis=1, keepdims=True)
        counts = shares.sum(axis=0)
        weights, means = counts / len(x), shares.T @ x / counts[:, None]
        spreads = shares.T @ x**2 / counts[:, None] - means**2 + 1e-6
    return means


def life(board):
    for _ in range(50):
        neighbours = sum(
            np.roll(np.roll(board, i, 0), j, 1)
            for i in (-1, 0, 1)
            for j in (-1, 0, 1)
            if i != 0 or j != 0
        )
        board = ((neighbours == 3) | ((board == 1) & (neighbours == 2))).astype(np.uint8)
    return board


def barrier_option(noise):
    step = 1 / noise.shape[1]
    paths = 100 * np.exp(np.cumsum(0.03 * step + 0.2 * np.sqrt(step) * noise, axis=1))
    payoff = np.maximum(paths.mean(axis=1) - 100, 0)
    return np.where((paths > 130).any(axis=1), 0, payoff).mean()


def backpropagation(x, labels, first, second):
    for start in range(0, len(x), 64):
        batch, wanted = x[start : start + 64], labels[start : start + 64]
        hidden = np.maximum(batch @ first, 0)
        scores = np.exp(hidden @ second)
        error = scores / scores.sum(axis=1, keepdims=True)
        error[np.arange(len(batch)), wanted] -= 1
        back = error @ second.T
        back[hidden <= 0] = 0
        second -= 0.001 * hidden.T @ error
        first -= 0.001 * batch.T @ back
    return first


def particle_in_cell(position, velocity):
    cells = 256
    for _ in range(10):
        left = np.floor(position).astype(int)
        right, share = (left + 1) % cells, position - left
        charge = np.bincount(left, 1 - share, cells) + np.bincount(right, share, cells)
        field = np.cumsum(charge / charge.mean() - 1)
        field -= field.mean()
        velocity += 0.1 * ((1 - share) * field[left] + share * field[right])
        position = np.mod(position + 0.1 * velocity, cells)
    return velocity


def nearest_neighbours(known, values, asked):
    distances = np.sqrt(((asked[:, None, :] - known[None, :, :]) ** 2).sum(axis=-1))
    return values[np.argsort(distances, axis=1)[:, :5]].mean(axis=1)


def forward_backward(moves, emits, seen):
    count, states = len(seen), len(moves)
    forward, backward = np.zeros((count, states)), np.ones((count, states))
    forward[0] = emits[:, seen[0]] / states
    for t in range(1, count):
        forward[t] = (forward[t - 1] @ moves) * emits[:, seen[t]]
        forward[t] /= forward[t].sum()
    for t in range(count - 2, -1, -1):
        backward[t] = moves @ (emits[:, seen[t + 1]] * backward[t + 1])
        backward[t] /= backward[t].sum()
    return forward * backward


def shock_tube(state):
    time = 0.0
    while time < 0.02:
        density, momentum, energy = state
        speed = momentum / density
        pressure = 0.4 * (energy - 0.5 * momentum * speed)
        fastest = np.abs(speed) + np.sqrt(1.4 * pressure / density)
        flux = np.array([momentum, momentum * speed + pressure, (energy + pressure) * speed])
        jump = np.maximum(fastest[1:], fastest[:-1]) * np.diff(state, axis=1)
        across = 0.5 * (flux[:, 1:] + flux[:, :-1] - jump)
        ratio = 0.5 / fastest.max()
        state[:, 1:-1] -= ratio * np.diff(across, axis=1)
        time += ratio / state.shape[1]
    return state


def recommender(users, items, ratings, tastes, traits):
    for user, item, rating in zip(users, items, ratings):  # noqa: B905
        error = rating - tastes[user] @ traits[item]
        tastes[user] += 0.01 * (error * traits[item] - 0.1 * tastes[user])
        traits[item] += 0.01 * (error * tastes[user] - 0.1 * traits[item])
    return traits


def edges(image):
    grey = np.pad(image @ np.array([0.299, 0.587, 0.114]), 2, mode="edge")
    weights, (height, width) = np.array([1, 4, 6, 4, 1]) / 16, image.shape[:2]
    smooth = np.zeros((height, width))
    for i in range(5):
        for j in range(5):
            smooth += weights[i] * weights[j] * grey[i : i + height, j : j + width]
    down, across = smooth[2:, 1:-1] - smooth[:-2, 1:-1], smooth[1:-1, 2:] - smooth[1:-1, :-2]
    strength = np.hypot(down, across)
    return (255 * strength / strength.max()).astype(np.uint8)


def dijkstra(lengths):
    distance, is_done = np.full(len(lengths), np.inf), np.zeros(len(lengths), np.bool_)
    distance[0] = 0
    for _ in range(len(lengths)):
        nearest = np.argmin(np.where(is_done, np.inf, distance))
        is_done[nearest] = True
        through = distance[nearest] + lengths[nearest]
        is_shorter = through < distance
        distance[is_shorter] = through[is_shorter]
    return distance


def inputs(name):
    rng = np.random.default_rng(0)
    uniform, normal, integers = rng.random, rng.standard_normal, rng.integers
    is_left = np.arange(5000) < 2500
    return {
        "lattice_boltzmann": lambda: (1 + 0.1 * uniform((100, 400, 9)), uniform((100, 400)) < 0.05),
        "mixture": lambda: (normal((20_000, 6)), normal((8, 6))),
        "life": lambda: (integers(2, size=(500, 500), dtype=np.uint8),),
        "barrier_option": lambda: (normal((20_000, 252)),),
        "backpropagation": lambda: (
            normal((6400, 196)),
            integers(10, size=6400),
            normal((196, 100)) / 14,
            normal((100, 10)) / 10,
        ),
        "particle_in_cell": lambda: (256 * uniform(200_000), normal(200_000)),
        "nearest_neighbours": lambda: (normal((3000, 10)), normal(3000), normal((500, 10))),
        "forward_backward": lambda: (uniform((12, 12)), uniform((12, 6)), integers(6, size=20_000)),
        "shock_tube": lambda: (np.where(is_left, [[1], [0], [2.5]], [[0.125], [0], [0.25]]),),
        "recommender": lambda: (
            *integers(1000, size=(2, 50_000)),
            5 * uniform(50_000),
            *uniform((2, 1000, 20)) / 4,
        ),
        "edges": lambda: (integers(256, size=(720, 1280, 3), dtype=np.uint8),),
        "dijkstra": lambda: (uniform((2000, 2000)),),
    }[name]()
