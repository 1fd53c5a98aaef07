"""The programs as loops for Numba, on all cores where their trips are independent."""

import numpy as np
from everyday import with_numpy
from everyday.with_numpy import EAST, NORTH, OPPOSITE, SHARES
from numba import njit, prange

serial, parallel = (njit(cache=True, error_model="numpy", parallel=x) for x in (False, True))
forward_backward = serial(with_numpy.forward_backward)


@parallel
def lattice_boltzmann(f, wall):
    (height, width), new = wall.shape, np.empty_like(f)
    for _ in range(20):
        for y in prange(height):
            own = np.empty(9)
            for x in range(width):
                density = u = v = 0.0
                for i in range(9):
                    row, column = np.int64(y) - NORTH[i], x - EAST[i]
                    own[i] = f[row * (row < height), column * (column < width), i]
                    density, u, v = density + own[i], u + own[i] * EAST[i], v + own[i] * NORTH[i]
                u, v = u / density, v / density
                for i in range(9):
                    along = EAST[i] * u + NORTH[i] * v
                    calm = 1 + 3 * along + 4.5 * along**2 - 1.5 * (u**2 + v**2)
                    relaxed = own[i] + (density * SHARES[i] * calm - own[i]) / 0.6
                    new[y, x, i] = own[OPPOSITE[i]] if wall[y, x] else relaxed
        f, new = new, f
    return f


@parallel
def _shares(x, means, spreads, bias):
    shares = np.empty((len(x), len(means)))
    for n in prange(len(x)):
        highest, total = -np.inf, 0.0
        for k in range(len(means)):
            squares = 0.0
            for d in range(x.shape[1]):
                squares += (x[n, d] - means[k, d]) ** 2 / spreads[k, d]
            shares[n, k] = bias[k] - 0.5 * squares
            highest = max(highest, shares[n, k])
        for k in range(len(means)):
            shares[n, k] = np.exp(shares[n, k] - highest)
            total += shares[n, k]
        for k in range(len(means)):
            shares[n, k] /= total
    return shares


@serial
def mixture(x, means):
    spreads, weights, squares = np.ones(means.shape), np.ones(len(means)) / len(means), x**2
    for _ in range(10):
        shares = _shares(x, means, spreads, np.log(weights) - 0.5 * np.log(spreads).sum(axis=1))
        counts = shares.sum(axis=0)
        weights, means = counts / len(x), shares.T @ x / counts[:, None]
        spreads = shares.T @ squares / counts[:, None] - means**2 + 1e-6
    return means


@parallel
def life(board):
    (height, width), new = board.shape, np.empty_like(board)
    for _ in range(50):
        for y in prange(height):
            row = np.int64(y)
            sums = np.empty(width + 2, np.uint8)
            above, own, below = board[row - 1], board[row], board[(row + 1) % height]
            for x in range(width):
                sums[x + 1] = above[x] + own[x] + below[x]
            sums[0], sums[-1] = sums[-2], sums[1]
            for x in range(width):
                count = np.uint8(sums[x] + sums[x + 1] + sums[x + 2])
                new[y, x] = (count == 3) | ((own[x] == 1) & (count == 4))
        board, new = new, board
    return board


@parallel
def barrier_option(noise):
    step, total = 1 / noise.shape[1], 0.0
    for path in prange(len(noise)):
        walk = prices = highest = 0.0
        for z in noise[path]:
            walk += 0.03 * step + 0.2 * np.sqrt(step) * z
            price = 100 * np.exp(walk)
            prices, highest = prices + price, max(highest, price)
        total += 0.0 if highest > 130 else max(prices * step - 100, 0.0)
    return total / len(noise)


@serial
def backpropagation(x, labels, first, second):
    for start in range(0, len(x), 64):
        batch = x[start : start + 64]
        hidden = np.maximum(batch @ first, 0)
        scores = np.exp(hidden @ second)
        error = scores / scores.sum(axis=1)[:, None]
        for n in range(len(batch)):
            error[n, labels[start + n]] -= 1
        back = (error @ second.T) * (hidden > 0)
        second -= hidden.T @ (0.001 * error)
        first -= batch.T @ (0.001 * back)
    return first


@serial
def particle_in_cell(position, velocity):
    cells = 256
    for _ in range(10):
        charge = np.zeros(cells)
        for x in position:
            charge[int(x)] += 1 - (x - int(x))
            charge[(int(x) + 1) % cells] += x - int(x)
        field = np.cumsum(charge / charge.mean() - 1)
        field -= field.mean()
        for n, x in enumerate(position):
            left, share = int(x), x - int(x)
            velocity[n] += 0.1 * ((1 - share) * field[left] + share * field[(left + 1) % cells])
            position[n] = (x + 0.1 * velocity[n]) % cells
    return velocity


@parallel
def nearest_neighbours(known, values, asked):
    result = np.empty(len(asked))
    for n in prange(len(asked)):
        squares = np.zeros(len(known))
        for k in range(len(known)):
            for d in range(known.shape[1]):
                squares[k] += (asked[n, d] - known[k, d]) ** 2
        result[n] = values[np.argsort(np.sqrt(squares))[:5]].mean()
    return result


@serial
def shock_tube(state):
    time, cells = 0.0, state.shape[1]
    flux, fastest, across = np.empty_like(state), np.empty(cells), np.empty(cells - 1)
    while time < 0.02:
        for i in range(cells):
            density, momentum, energy = state[0, i], state[1, i], state[2, i]
            speed = momentum / density
            pressure = 0.4 * (energy - 0.5 * momentum * speed)
            fastest[i] = abs(speed) + np.sqrt(1.4 * pressure / density)
            flux[0, i], flux[1, i] = momentum, momentum * speed + pressure
            flux[2, i] = (energy + pressure) * speed
        ratio = 0.5 / fastest.max()
        for k in range(3):
            for i in range(cells - 1):
                jump = max(fastest[i + 1], fastest[i]) * (state[k, i + 1] - state[k, i])
                across[i] = 0.5 * (flux[k, i + 1] + flux[k, i] - jump)
            for i in range(cells - 2):
                state[k, i + 1] -= ratio * (across[i + 1] - across[i])
        time += ratio / cells
    return state


@serial
def recommender(users, items, ratings, tastes, traits):
    for n in range(len(ratings)):
        taste, trait, error = tastes[users[n]], traits[items[n]], ratings[n]
        for k in range(len(taste)):
            error -= taste[k] * trait[k]
        for k in range(len(taste)):
            taste[k] += 0.01 * (error * trait[k] - 0.1 * taste[k])
            trait[k] += 0.01 * (error * taste[k] - 0.1 * trait[k])
    return traits


@parallel
def edges(image):
    weights, (height, width) = np.array([1, 4, 6, 4, 1]) / 16, image.shape[:2]
    grey, smooth = np.empty((height + 4, width + 4)), np.zeros((height, width))
    for y in prange(height + 4):
        row = image[min(max(np.int64(y) - 2, 0), height - 1)]
        for x in range(width + 4):
            red, green, blue = row[min(max(x - 2, 0), width - 1)]
            grey[y, x] = 0.299 * red + 0.587 * green + 0.114 * blue
    for y in prange(height):
        for i in range(5):
            for j in range(5):
                weight, row = weights[i] * weights[j], grey[np.int64(y) + i, j:]
                for x in range(width):
                    smooth[y, x] += weight * row[x]
    down, across = smooth[2:, 1:-1] - smooth[:-2, 1:-1], smooth[1:-1, 2:] - smooth[1:-1, :-2]
    strength = np.sqrt(down**2 + across**2)
    return (255 * strength / strength.max()).astype(np.uint8)


@serial
def dijkstra(lengths):
    distance, is_done = np.full(len(lengths), np.inf), np.zeros(len(lengths), np.bool_)
    distance[0] = 0
    for _ in range(len(lengths)):
        nearest, least = 0, np.inf
        for n in range(len(lengths)):
            if distance[n] < least and not is_done[n]:
                nearest, least = n, distance[n]
        is_done[nearest] = True
        for n in range(len(lengths)):
            distance[n] = min(distance[n], least + lengths[nearest, n])
    return distance
