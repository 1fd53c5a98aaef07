"""The programs for `jax.jit`, with its own loops and no writes."""

import jax
import jax.numpy as jnp
from everyday.with_numpy import EAST, NORTH, OPPOSITE, SHARES
from jax import lax

jax.config.update("jax_enable_x64", True)


def repeat(count, step, state):
    return lax.fori_loop(0, count, lambda _, state: step(state), state)


def lattice_boltzmann(f, wall):
    east, north, shares = (x[:, None, None] for x in (EAST, NORTH, SHARES))

    def step(f):
        f = jnp.stack([jnp.roll(f[i], (NORTH[i], EAST[i]), (0, 1)) for i in range(9)])
        density = sum(f)
        u, v = sum(f * east) / density, sum(f * north) / density
        along = east * u + north * v
        calm = density * shares * (1 + 3 * along + 4.5 * along**2 - 1.5 * (u**2 + v**2))
        return jnp.where(wall, f[OPPOSITE], f + (calm - f) / 0.6)

    return repeat(20, step, f.transpose(2, 0, 1)).transpose(1, 2, 0)


def mixture(x, means):
    def step(state):
        means, spreads, weights = state
        squares = ((x[:, None, :] - means) ** 2 / spreads).sum(axis=2)
        shares = jax.nn.softmax(jnp.log(weights) - 0.5 * (squares + jnp.log(spreads).sum(axis=1)))
        counts = shares.sum(axis=0)
        means = shares.T @ x / counts[:, None]
        return means, shares.T @ x**2 / counts[:, None] - means**2 + 1e-6, counts / len(x)

    return repeat(10, step, (means, jnp.ones(means.shape), jnp.ones(len(means)) / len(means)))[0]


def life(board):
    def step(board):
        sums = board + jnp.roll(board, 1, 0) + jnp.roll(board, -1, 0)
        count = sums + jnp.roll(sums, 1, 1) + jnp.roll(sums, -1, 1)
        return ((count == 3) | ((board == 1) & (count == 4))).astype(jnp.uint8)

    return repeat(50, step, board)


def barrier_option(noise):
    step = 1 / noise.shape[1]
    paths = 100 * jnp.exp(jnp.cumsum(0.03 * step + 0.2 * step**0.5 * noise, axis=1))
    payoff = jnp.maximum(paths.mean(axis=1) - 100, 0)
    return jnp.where((paths > 130).any(axis=1), 0, payoff).mean()


def backpropagation(x, labels, first, second):
    def step(weights, data):
        (first, second), (batch, wanted) = weights, data
        hidden = jnp.maximum(batch @ first, 0)
        error = jax.nn.softmax(hidden @ second) - jax.nn.one_hot(wanted, second.shape[1])
        back = jnp.where(hidden > 0, error @ second.T, 0)
        return (first - 0.001 * batch.T @ back, second - 0.001 * hidden.T @ error), None

    batches = x.reshape(-1, 64, x.shape[1]), labels.reshape(-1, 64)
    return lax.scan(step, (first, second), batches)[0][0]


def particle_in_cell(position, velocity):
    cells = 256

    def step(state):
        position, velocity = state
        left = jnp.floor(position).astype(int)
        right, share = (left + 1) % cells, position - left
        charge = jnp.zeros(cells).at[left].add(1 - share).at[right].add(share)
        field = jnp.cumsum(charge / charge.mean() - 1)
        field -= field.mean()
        velocity += 0.1 * ((1 - share) * field[left] + share * field[right])
        return jnp.mod(position + 0.1 * velocity, cells), velocity

    return repeat(10, step, (position, velocity))[1]


def nearest_neighbours(known, values, asked):
    distances = jnp.sqrt(((asked[:, None, :] - known[None, :, :]) ** 2).sum(axis=-1))
    return values[lax.top_k(-distances, 5)[1]].mean(axis=1)


def forward_backward(moves, emits, seen):
    def twice_scaled(x):
        return x / x.sum(), x / x.sum()

    first, last, likely = emits[:, seen[0]] / len(moves), jnp.ones(len(moves)), emits.T[seen[1:]]
    forward = lax.scan(lambda x, y: twice_scaled(x @ moves * y), first, likely)[1]
    backward = lax.scan(lambda x, y: twice_scaled(moves @ (x * y)), last, likely, reverse=True)[1]
    return jnp.vstack([first, forward]) * jnp.vstack([backward, last])


def shock_tube(state):
    def step(both):
        time, state = both
        density, momentum, energy = state
        speed = momentum / density
        pressure = 0.4 * (energy - 0.5 * momentum * speed)
        fastest = jnp.abs(speed) + jnp.sqrt(1.4 * pressure / density)
        flux = jnp.array([momentum, momentum * speed + pressure, (energy + pressure) * speed])
        jump = jnp.maximum(fastest[1:], fastest[:-1]) * jnp.diff(state, axis=1)
        across = 0.5 * (flux[:, 1:] + flux[:, :-1] - jump)
        ratio = 0.5 / fastest.max()
        return time + ratio / state.shape[1], state.at[:, 1:-1].add(-ratio * jnp.diff(across))

    return lax.while_loop(lambda both: both[0] < 0.02, step, (0.0, state))[1]


def recommender(users, items, ratings, tastes, traits):
    def step(state, rated):
        (tastes, traits), (user, item, rating) = state, rated
        taste, trait = tastes[user], traits[item]
        error = rating - taste @ trait
        tastes = tastes.at[user].add(0.01 * (error * trait - 0.1 * taste))
        return (tastes, traits.at[item].add(0.01 * (error * tastes[user] - 0.1 * trait))), None

    return lax.scan(step, (tastes, traits), (users, items, ratings))[0][1]


def edges(image):
    grey = jnp.pad(image.astype(float) @ jnp.array([0.299, 0.587, 0.114]), 2, mode="edge")
    weights, (height, width) = jnp.array([1, 4, 6, 4, 1]) / 16, image.shape[:2]
    smooth = sum(
        weights[i] * weights[j] * grey[i : i + height, j : j + width]
        for i in range(5)
        for j in range(5)
    )
    down, across = smooth[2:, 1:-1] - smooth[:-2, 1:-1], smooth[1:-1, 2:] - smooth[1:-1, :-2]
    strength = jnp.hypot(down, across)
    return (255 * strength / strength.max()).astype(jnp.uint8)


def dijkstra(lengths):
    def step(state):
        distance, is_done = state
        nearest = jnp.argmin(jnp.where(is_done, jnp.inf, distance))
        through = distance[nearest] + lengths[nearest]
        return jnp.minimum(distance, through), is_done.at[nearest].set(True)

    start = jnp.full(len(lengths), jnp.inf).at[0].set(0), jnp.zeros(len(lengths), bool)
    return repeat(len(lengths), step, start)[0]
