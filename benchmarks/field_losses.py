"""Losses from other fields, each in its natural units and parameters, with data from a known model.

A case takes a generator and three hidden functions of the features, each from 0 to 1. It returns the loss, the targets
and the scores that made them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid, softplus
from jax.scipy.special import gammaln, ndtr
from scipy import special, stats

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def normal_nll(y, mean, scale):
    return ((y - mean) / scale) ** 2 / 2 + jnp.log(scale)


def log_loss(y, chance):
    return -y * jnp.log(chance) - (1 - y) * jnp.log(1 - chance)


def coin(random, chance):
    return 1.0 * (random.random(len(chance)) < chance)


# Finance and insurance


@case
def qlike_variance(random, a, b, c):
    variance = (0.004 + 0.04 * a * b) ** 2
    return lambda raw, y: y / raw + jnp.log(raw), variance * random.chisquare(5, len(a)) / 5, variance


@case
def market_beta(random, a, b, c):
    market, alpha, beta = random.normal(4e-4, 0.012, len(a)), 0.004 * (a - 0.5), 0.3 + 1.5 * b
    y = {"stock": alpha + beta * market + random.normal(0, 0.005, len(a)), "market": market}
    return lambda raw, y: (y["stock"] - raw[0] - raw[1] * y["market"]) ** 2, y, (alpha, beta)


@case
def implied_volatility(random, a, b, c):
    def price(volatility, y):
        spread = volatility * jnp.sqrt(y["years"])
        d = jnp.log(100 / y["strike"]) / spread + spread / 2
        return 100 * ndtr(d) - y["strike"] * ndtr(d - spread)

    truth, y = (
        0.1 + 0.4 * a + 0.2 * b,
        {"strike": random.uniform(70, 130, len(a)), "years": random.uniform(0.1, 2, len(a))},
    )
    y["price"] = np.asarray(price(truth, y)) + random.normal(0, 0.5, len(a))
    return lambda raw, y: (price(raw, y) - y["price"]) ** 2, y, truth


@case
def kelly_fraction(random, a, b, c):
    chance = 0.5 + 0.45 * (a * b * 2 - 0.6).clip(-1, 1)
    return lambda raw, y: -jnp.log1p(raw * y), 2 * coin(random, chance) - 1, 2 * chance - 1


@case
def value_at_risk_and_shortfall(random, a, b, c):
    def fissler_ziegel(raw, y):
        var, shortfall = raw
        return -jnp.where(y <= var, var - y, 0) / (0.1 * shortfall) + var / shortfall + jnp.log(-shortfall)

    scale = 0.005 * np.exp(2.5 * a + b)
    return fissler_ziegel, random.normal(0, scale), (-1.2816 * scale, -1.755 * scale)


@case
def exponential_utility(random, a, b, c):
    mean = 0.06 * (a - 0.5) + 0.04 * (b - 0.5)
    return lambda raw, y: jnp.exp(-0.002 * raw * y), random.normal(mean, 0.03), mean / 0.03**2 / 0.002


@case
def pareto_claims(random, a, b, c):
    shape = 0.6 + 6 * a * b
    return lambda raw, y: (raw + 1) * jnp.log(y / 1e4) - jnp.log(raw), 1e4 * (1 + random.pareto(shape)), shape


@case
def bond_yield(random, a, b, c):
    rate, years = 0.01 + 0.08 * a + 0.03 * b, random.uniform(1, 30, len(a))
    y = {"price": 1000 / (1 + rate) ** years + random.normal(0, 10, len(a)), "years": years}
    return lambda raw, y: abs(y["price"] - 1000 / (1 + raw) ** y["years"]), y, rate


# Pharmacology and medicine


@case
def michaelis_menten(random, a, b, c):
    top, half, dose = 200 + 300 * a, 2 + 20 * b, random.choice([1.0, 3, 10, 30, 100], len(a))
    y = {"rate": top * dose / (half + dose) + random.normal(0, 15, len(a)), "dose": dose}
    return lambda raw, y: (y["rate"] - raw[0] * y["dose"] / (raw[1] + y["dose"])) ** 2, y, (top, half)


@case
def hill_response(random, a, b, c):
    ec50, slope, dose = 1e-8 * 10 ** (2 * a), 0.8 + b, 10 ** random.uniform(-9.5, -4.5, len(a))
    y = {"effect": 100 / (1 + (ec50 / dose) ** slope) + random.normal(0, 5, len(a)), "dose": dose}
    return lambda raw, y: (y["effect"] - 100 / (1 + (raw[0] / y["dose"]) ** raw[1])) ** 2, y, (ec50, slope)


@case
def one_compartment(random, a, b, c):
    clearance, volume, hours = 2 + 6 * a, 30 + 50 * b, random.uniform(0.5, 24, len(a))
    y = {"level": 500 / volume * np.exp(-clearance / volume * hours + random.normal(0, 0.15, len(a))), "hours": hours}
    return (
        lambda raw, y: (jnp.log(y["level"] * raw[1] / 500) + raw[0] / raw[1] * y["hours"]) ** 2,
        y,
        (clearance, volume),
    )


@case
def weibull_survival(random, a, b, c):
    scale, shape = 200 + 1500 * a, 0.8 + 2.5 * b
    time, end = scale * random.weibull(shape), random.uniform(200, 3000, len(a))

    def loss(raw, y):
        ratio = y["days"] / raw[0]
        return ratio ** raw[1] - y["died"] * jnp.log(raw[1] / raw[0] * ratio ** (raw[1] - 1))

    return loss, {"days": np.minimum(time, end), "died": 1.0 * (time < end)}, (scale, shape)


@case
def pooled_tests(random, a, b, c):
    prevalence, size = 0.002 * np.exp(4 * a + b), random.integers(2, 20, len(a))
    y = {"positive": coin(random, 1 - (1 - prevalence) ** size), "size": 1.0 * size}
    return lambda raw, y: log_loss(y["positive"], 1 - (1 - raw) ** y["size"]), y, prevalence


@case
def imperfect_test(random, a, b, c):
    logit = 10 * a + 4 * b - 8
    return (
        lambda raw, y: log_loss(y, 0.05 + 0.85 * sigmoid(raw)),
        coin(random, 0.05 + 0.85 * special.expit(logit)),
        logit,
    )


# Ecology and the earth


@case
def von_bertalanffy(random, a, b, c):
    longest, pace, age = 400 + 600 * a, 0.1 + 0.4 * b, random.uniform(1, 15, len(a))
    y = {"length": longest * (1 - np.exp(-pace * age)) + random.normal(0, 25, len(a)), "age": age}
    return lambda raw, y: (y["length"] - raw[0] * (1 - jnp.exp(-raw[1] * y["age"]))) ** 2, y, (longest, pace)


@case
def occupancy(random, a, b, c):
    def loss(raw, y):
        present, seen = sigmoid(raw)
        return -jnp.log(present * seen**y * (1 - seen) ** (8 - y) + (1 - present) * (y == 0))

    present, seen = 6 * a - 2.5, 4 * b - 2
    return loss, coin(random, special.expit(present)) * random.binomial(8, special.expit(seen)), (present, seen)


@case
def ricker_recruitment(random, a, b, c):
    growth, crowding, stock = 2 + 6 * a, 1e-5 * (1 + 2 * b), random.uniform(1e4, 2e5, len(a))
    y = {"recruits": growth * stock * np.exp(-crowding * stock + random.normal(0, 0.2, len(a))), "stock": stock}
    return (
        lambda raw, y: (jnp.log(y["recruits"] / (raw[0] * y["stock"])) + raw[1] * y["stock"]) ** 2,
        y,
        (growth, crowding),
    )


@case
def allometry(random, a, b, c):
    power, length = 2.6 + 0.6 * b, random.uniform(20, 60, len(a))
    factor = (600 + 500 * a) / 40**power
    y = {"grams": factor * length**power + random.normal(0, 40, len(a)), "cm": length}
    return lambda raw, y: (y["grams"] - raw[0] * y["cm"] ** raw[1]) ** 2, y, (factor, power)


@case
def wind_direction(random, a, b, c):
    degrees, steadiness = 300 + 120 * a, 1 + 12 * b

    def loss(raw, y):
        return jnp.log(jax.scipy.special.i0e(raw[1])) + abs(raw[1]) - raw[1] * jnp.cos(jnp.radians(y - raw[0]))

    return loss, np.degrees(random.vonmises(np.radians(degrees), steadiness)) % 360, (degrees, steadiness)


@case
def gumbel_floods(random, a, b, c):
    def loss(raw, y):
        z = (y - raw[0]) / raw[1]
        return z + jnp.exp(-z) + jnp.log(raw[1])

    place, scale = 800 + 3000 * a, 100 + 400 * b
    return loss, random.gumbel(place, scale), (place, scale)


# Physics and engineering


@case
def arrhenius(random, a, b, c):
    energy, kelvin = 6e4 + 3e4 * b, random.uniform(330, 400, len(a))
    log_factor = 2 * a + energy / (8.314 * 360)
    y = {"log_rate": log_factor - energy / (8.314 * kelvin) + random.normal(0, 0.1, len(a)), "kelvin": kelvin}
    return lambda raw, y: (y["log_rate"] - raw[0] + raw[1] / (8.314 * y["kelvin"])) ** 2, y, (log_factor, energy)


@case
def resonance(random, a, b, c):
    mass, width = 88 + 6 * a, 0.3 + 2 * b
    return (
        lambda raw, y: jnp.log(((y - raw[0]) ** 2 + raw[1] ** 2) / raw[1]),
        mass + width * random.standard_cauchy(len(a)),
        (mass, width),
    )


@case
def counts_over_background(random, a, b, c):
    source, background = 40 * a**3 * b, random.uniform(2, 10, len(a))
    y = {"counts": 1.0 * random.poisson(source + background), "background": background}
    return lambda raw, y: raw - y["counts"] * jnp.log(raw + y["background"]), y, source


@case
def amplitude_and_phase(random, a, b, c):
    amplitude, phase, time = 2 + 3 * b, 2.5 * a, random.uniform(0, 20, len(a))
    y = {"volts": amplitude * np.sin(time + phase) + random.normal(0, 0.5, len(a)), "time": time}
    return lambda raw, y: (y["volts"] - raw[0] * jnp.sin(y["time"] + raw[1])) ** 2, y, (amplitude, phase)


@case
def position_from_range(random, a, b, c):
    east, north, masts = 5e5 + 3000 * a, 4.2e6 + 3000 * b, random.uniform(-8000, 11000, (2, len(a)))
    y = {"east": 5e5 + masts[0], "north": 4.2e6 + masts[1]}
    y["metres"] = np.hypot(east - y["east"], north - y["north"]) + random.normal(0, 100, len(a))
    return lambda raw, y: (jnp.hypot(raw[0] - y["east"], raw[1] - y["north"]) - y["metres"]) ** 2, y, (east, north)


# Choice, ranking and causal inference


@case
def willingness_to_pay(random, a, b, c):
    worth, offer = 150 + 400 * a + 100 * b, random.uniform(100, 800, len(a))
    y = {"accepted": coin(random, special.expit((worth - offer) / 20)), "offer": offer}
    return lambda raw, y: softplus((1 - 2 * y["accepted"]) * (raw - y["offer"]) / 20), y, worth


@case
def plackett_luce(random, a, b, c):
    def loss(raw, y):
        ordered = raw[y]
        return (jax.lax.cumlogsumexp(ordered, reverse=True) - ordered).sum()

    worth = np.stack([4 * a, 4 * b, 4 * c, 2 + 0 * a], 1)
    return loss, np.argsort(-worth - random.gumbel(size=worth.shape)), tuple(worth.T)


@case
def item_response(random, a, b, c):
    difficulty, discrimination, ability = 500 + 300 * (a - 0.5), 0.01 + 0.03 * b, random.normal(500, 100, len(a))
    y = {"right": coin(random, special.expit(discrimination * (ability - difficulty))), "ability": ability}
    return (
        lambda raw, y: softplus((1 - 2 * y["right"]) * raw[1] * (y["ability"] - raw[0])),
        y,
        (difficulty, discrimination),
    )


@case
def r_learner(random, a, b, c):
    effect, propensity = 3000 * a - 1000 * b, 0.05 + 0.5 * c
    surprise = coin(random, propensity) - propensity
    y = {"residual": effect * surprise + random.normal(0, 400, len(a)), "surprise": surprise}
    return lambda raw, y: (y["residual"] - raw * y["surprise"]) ** 2, y, effect


@case
def balancing_weights(random, a, b, c):
    chance = special.expit(4 * a + 2 * b - 3)
    return lambda raw, y: y * raw**2 - 2 * raw * (1 - y), coin(random, chance), (1 - chance) / chance


@case
def dirichlet_shares(random, a, b, c):
    def loss(raw, y):
        return gammaln(raw).sum() - gammaln(raw.sum()) - ((raw - 1) * jnp.log(y)).sum()

    truth = 2 + 30 * a, 2 + 30 * b, 5 + 10 * c
    amounts = random.gamma(np.stack(truth, 1))
    return loss, amounts / amounts.sum(1, keepdims=True), truth


# Chemistry, operations, sport and signals


@case
def langmuir_isotherm(random, a, b, c):
    capacity, affinity, pressure = 40 + 160 * a, 2e-5 + 2e-4 * b, 10 ** random.uniform(3, 5.5, len(a))
    y = {"pressure": pressure, "uptake": capacity / (1 + 1 / (affinity * pressure)) + random.normal(0, 3, len(a))}

    def loss(raw, y):
        return (y["uptake"] - raw[0] * raw[1] * y["pressure"] / (1 + raw[1] * y["pressure"])) ** 2

    return loss, y, (capacity, affinity)


@case
def titration(random, a, b, c):
    pka, ph = 4 + 4 * a + b, random.uniform(2, 11, len(a))
    y = {"ph": ph, "ionised": 1 / (1 + 10 ** (pka - ph)) + random.normal(0, 0.05, len(a))}
    return lambda raw, y: (y["ionised"] - 1 / (1 + 10 ** (raw - y["ph"]))) ** 2, y, pka


@case
def beer_lambert(random, a, b, c):
    attenuation, depth = 20 + 150 * a * c, random.uniform(0.002, 0.03, len(a))
    y = {"depth": depth, "photons": 1.0 * random.poisson(5000 * np.exp(-attenuation * depth))}
    return lambda raw, y: 5000 * jnp.exp(-raw * y["depth"]) + y["photons"] * raw * y["depth"], y, attenuation


@case
def queue_waits(random, a, b, c):
    service, arrivals = 11 + 25 * a * b, random.uniform(2, 10, len(a))
    y = {"arrivals": arrivals, "wait": random.exponential(1 / (service - arrivals))}
    return lambda raw, y: (raw - y["arrivals"]) * y["wait"] - jnp.log(raw - y["arrivals"]), y, service


@case
def order_quantity(random, a, b, c):
    demand = 200 + 20_000 * a * b
    y = demand * random.gamma(10, 0.1, len(a))
    return lambda raw, y: 80 * y / raw + 1.5 * raw / 2, y, np.sqrt(2 * 80 * demand / 1.5)


@case
def geometric_attempts(random, a, b, c):
    chance = 0.002 + 0.2 * a * b
    return lambda raw, y: -jnp.log(raw) - (y - 1) * jnp.log1p(-raw), 1.0 * random.geometric(chance), chance


@case
def elo_rating(random, a, b, c):
    rating, rival = 1200 + 1100 * a + 300 * b, random.uniform(1200, 2500, len(a))
    y = {"rival": rival, "won": random.binomial(10, 1 / (1 + 10 ** ((rival - rating) / 400))) / 10}
    return lambda raw, y: log_loss(y["won"], 1 / (1 + 10 ** ((y["rival"] - raw) / 400))), y, rating


@case
def beta_binomial(random, a, b, c):
    def loss(raw, y):
        hits, misses = y["hits"], 60 - y["hits"]
        posterior = gammaln(raw[0] + hits) + gammaln(raw[1] + misses) - gammaln(raw.sum() + 60)
        return gammaln(raw).sum() - gammaln(raw.sum()) - posterior

    truth = 1 + 15 * a, 2 + 20 * b
    return loss, {"hits": 1.0 * random.binomial(60, random.beta(*truth))}, truth


@case
def rayleigh_fading(random, a, b, c):
    scale = 2e-6 + 3e-5 * a * b
    return lambda raw, y: y**2 / (2 * raw**2) + 2 * jnp.log(raw), random.rayleigh(scale), scale


@case
def path_loss(random, a, b, c):
    level, exponent, metres = -30 - 25 * a, 2 + 2 * b, random.uniform(50, 2000, len(a))
    y = {"metres": metres, "dbm": level - 10 * exponent * np.log10(metres) + random.laplace(0, 3, len(a))}
    return lambda raw, y: abs(y["dbm"] - raw[0] + 10 * raw[1] * jnp.log10(y["metres"])), y, (level, exponent)


@case
def inverse_gaussian(random, a, b, c):
    def loss(raw, y):
        return raw[1] * (y - raw[0]) ** 2 / (2 * raw[0] ** 2 * y) - jnp.log(raw[1]) / 2

    truth = 300 + 900 * a, 2000 + 30_000 * b
    return loss, random.wald(*truth), truth


@case
def cobb_douglas(random, a, b, c):
    productivity, share = 2 + 6 * a, 0.2 + 0.4 * b
    capital, labour = 10 ** random.uniform(2, 4, len(a)), 10 ** random.uniform(1, 2.5, len(a))
    output = productivity * capital**share * labour ** (1 - share) * random.lognormal(0, 0.15, len(a))

    def loss(raw, y):
        return jnp.log(y["output"] / (raw[0] * y["capital"] ** raw[1] * y["labour"] ** (1 - raw[1]))) ** 2

    return loss, {"capital": capital, "labour": labour, "output": output}, (productivity, share)


@case
def time_of_day(random, a, b, c):
    hour = 20 + 8 * a + 2 * b
    y = (hour + random.normal(0, 1.5, len(a))) % 24
    return lambda raw, y: abs((raw - y + 12) % 24 - 12), y, hour


@case
def drift_diffusion(random, a, b, c):
    drift, volatility, years = 0.6 * a - 0.2, 0.05 + 0.4 * b, random.uniform(0.2, 3, len(a))
    y = {"years": years, "gain": (drift - volatility**2 / 2) * years + volatility * random.normal(0, np.sqrt(years))}

    def loss(raw, y):
        return normal_nll(y["gain"], (raw[0] - raw[1] ** 2 / 2) * y["years"], raw[1] * jnp.sqrt(y["years"]))

    return loss, y, (drift, volatility)


# Astronomy, materials, genetics and health


@case
def stellar_distance(random, a, b, c):
    parsecs = 50 + 900 * a * b + 100 * c
    return lambda raw, y: ((y - 1000 / raw) / 0.3) ** 2, 1000 / parsecs + random.normal(0, 0.3, len(a)), parsecs


@case
def black_body(random, a, b, c):
    def radiance(kelvin, microns):
        return 1 / (microns**5 * jnp.expm1(14388 / (microns * kelvin)))

    kelvin, microns = 3000 + 5000 * a + 1000 * b, random.uniform(0.4, 2, len(a))
    y = {"microns": microns, "flux": np.asarray(radiance(kelvin, microns)) * random.lognormal(0, 0.2, len(a))}
    return lambda raw, y: jnp.log(radiance(raw, y["microns"]) / y["flux"]) ** 2, y, kelvin


@case
def fatigue_life(random, a, b, c):
    strength, exponent, stress = 700 + 600 * a, -0.06 - 0.06 * b, random.uniform(150, 450, len(a))
    y = {"stress": stress, "log_cycles": np.log(stress / strength) / exponent + random.normal(0, 0.7, len(a))}
    return lambda raw, y: (y["log_cycles"] - jnp.log(y["stress"] / raw[0]) / raw[1]) ** 2, y, (strength, exponent)


@case
def allele_frequency(random, a, b, c):
    frequency = 0.02 + 0.7 * a * b
    counts = random.multinomial(20, np.stack([frequency**2, 2 * frequency * (1 - frequency), (1 - frequency) ** 2], 1))

    def loss(raw, y):
        return -y @ jnp.log(jnp.stack([raw**2, 2 * raw * (1 - raw), (1 - raw) ** 2]))

    return loss, 1.0 * counts, frequency


@case
def genetic_distance(random, a, b, c):
    distance = 0.02 + 1.2 * a * c
    changed = random.binomial(200, 0.75 * (1 - np.exp(-4 * distance / 3))) / 200
    return lambda raw, y: log_loss(y, 0.75 * (1 - jnp.exp(-4 * raw / 3))), changed, distance


@case
def force_of_infection(random, a, b, c):
    rate, age = 0.003 + 0.1 * a * b, random.uniform(1, 70, len(a))
    y = {"age": age, "immune": random.binomial(8, 1 - np.exp(-rate * age)) / 8}
    return lambda raw, y: log_loss(y["immune"], 1 - jnp.exp(-raw * y["age"])), y, rate


@case
def gompertz_mortality(random, a, b, c):
    level, ageing = 2e-5 * np.exp(3 * a), 0.07 + 0.05 * b
    age = np.log1p(ageing * random.exponential(size=len(a)) / level) / ageing
    return lambda raw, y: raw[0] / raw[1] * jnp.expm1(raw[1] * y) - jnp.log(raw[0]) - raw[1] * y, age, (level, ageing)


@case
def correlation(random, a, b, c):
    rho, (first, second) = 1.9 * a - 0.95, random.normal(size=(2, len(a)))

    def loss(raw, y):
        return (y @ y - 2 * raw * y[0] * y[1]) / (1 - raw**2) + jnp.log(1 - raw**2)

    return loss, np.stack([first, rho * first + np.sqrt(1 - rho**2) * second], 1), rho


@case
def sound_levels(random, a, b, c):
    source, background = 45 + 40 * a + 5 * b, random.uniform(40, 65, len(a))

    def total(source, background):
        return 10 * jnp.log10(10 ** (source / 10) + 10 ** (background / 10))

    y = {"background": background, "heard": np.asarray(total(source, background)) + random.normal(0, 1.5, len(a))}
    return lambda raw, y: abs(total(raw, y["background"]) - y["heard"]), y, source


@case
def bare_negative_binomial(random, a, b, c):
    mean, size = 5 + 200 * a, 1 + 12 * b

    def loss(raw, y):
        mean, size = raw
        choose = gammaln(y + size) - gammaln(size)
        return -choose - size * jnp.log(size / (size + mean)) - y * jnp.log(mean / (size + mean))

    return loss, 1.0 * random.negative_binomial(size, size / (size + mean)), (mean, size)


# Engineering, medicine and the earth


@case
def wind_turbine_power(random, a, b, c):
    def power(raw, speed):
        return raw[0] * sigmoid((speed - raw[1]) / 1.5)

    rated, halfway, speed = 1500 + 2000 * a, 7 + 4 * b, 9 * random.weibull(2, len(a))
    y = {"speed": speed, "kilowatts": np.asarray(power((rated, halfway), speed)) + random.normal(0, 80, len(a))}
    return lambda raw, y: abs(power(raw, y["speed"]) - y["kilowatts"]), y, (rated, halfway)


@case
def diode_current(random, a, b, c):
    saturation, volts = 1e-12 * 30**a, random.uniform(0.45, 0.65, len(a))
    y = {"volts": volts, "amps": saturation * np.expm1(volts / 0.026) * random.lognormal(0, 0.2, len(a))}
    return lambda raw, y: jnp.log(raw * jnp.expm1(y["volts"] / 0.026) / y["amps"]) ** 2, y, saturation


@case
def gutenberg_richter(random, a, b, c):
    slope = 0.4 + 2 * a
    magnitude = 2.5 + random.exponential(1 / (slope * np.log(10)))
    return lambda raw, y: -jnp.log(raw * jnp.log(10) * 10 ** (-raw * (y - 2.5))), magnitude, slope


@case
def radiocarbon_age(random, a, b, c):
    years = 500 + 25_000 * a * c

    def loss(raw, y):
        expected = 400 * 0.5 ** (raw / 5730) + 3
        return expected - y * jnp.log(expected)

    return loss, 1.0 * random.poisson(400 * 0.5 ** (years / 5730) + 3), years


@case
def magnetic_relaxation(random, a, b, c):
    density, relaxation, echo = 600 + 900 * a, 40 + 120 * b, random.choice([10.0, 30, 60, 100, 160], len(a))
    y = {"echo": echo, "signal": density * np.exp(-echo / relaxation) + random.normal(0, 25, len(a))}
    return lambda raw, y: (raw[0] * jnp.exp(-y["echo"] / raw[1]) - y["signal"]) ** 2, y, (density, relaxation)


@case
def cure_fraction(random, a, b, c):
    cured, rate = 0.05 + 0.85 * a, 0.2 + 1.5 * b
    time = np.where(random.random(len(a)) < cured, np.inf, random.exponential(1 / rate))

    def loss(raw, y):
        cured, rate = sigmoid(raw[0]), jnp.exp(raw[1])
        relapse, free = (1 - cured) * rate * jnp.exp(-rate * y), cured + (1 - cured) * jnp.exp(-rate * y)
        return -jnp.log(jnp.where(y < 8, relapse, free))

    return loss, time.clip(max=8), (special.logit(cured), np.log(rate))


@case
def rating_curve(random, a, b, c):
    size, power, depth = 4 + 30 * a, 1.3 + 0.9 * b, random.uniform(0.3, 5, len(a))
    y = {"depth": depth, "flow": size * depth**power * random.lognormal(0, 0.1, len(a))}
    return lambda raw, y: abs(raw[0] * y["depth"] ** raw[1] / y["flow"] - 1), y, (size, power)


@case
def first_price_auction(random, a, b, c):
    rival = 20 + 120 * a
    y = {"value": np.full(len(a), 200.0), "rival": rival + random.logistic(0, 3, len(a))}
    bids = np.linspace(0, 200, 401)[:, None]
    best = bids[((200 - bids) * special.expit((bids - rival) / 3.6)).argmax(0), 0]
    return lambda raw, y: -(y["value"] - raw) * sigmoid((raw - y["rival"]) / 2), y, best


@case
def loan_prepayment(random, a, b, c):
    yearly, months = 0.02 + 0.5 * a * c, random.integers(1, 60, len(a))
    y = {"months": 1.0 * months, "prepaid": coin(random, 1 - (1 - yearly) ** (months / 12))}
    return lambda raw, y: log_loss(y["prepaid"], 1 - (1 - raw) ** (y["months"] / 12)), y, yearly


@case
def stopping_distance(random, a, b, c):
    reaction, friction, speed = 0.6 + 1.4 * b, 0.25 + 0.6 * a, random.uniform(5, 35, len(a))

    def metres(raw, speed):
        return raw[0] * speed + speed**2 / (2 * 9.81 * raw[1])

    y = {"speed": speed, "metres": metres((reaction, friction), speed) + random.normal(0, 3, len(a))}
    return lambda raw, y: (metres(raw, y["speed"]) - y["metres"]) ** 2, y, (reaction, friction)


@case
def polarisation_angle(random, a, b, c):
    degrees, analyser = 20 + 120 * a, random.uniform(0, 180, len(a))

    def loss(raw, y):
        expected = 2 + 50 * jnp.cos(jnp.deg2rad(raw - y["analyser"])) ** 2
        return expected - y["photons"] * jnp.log(expected)

    photons = random.poisson(2 + 50 * np.cos(np.deg2rad(degrees - analyser)) ** 2)
    return loss, {"analyser": analyser, "photons": 1.0 * photons}, degrees


@case
def log_logistic_lifetimes(random, a, b, c):
    hours, shape = 2000 * 20**a, 1.5 + 5 * b

    def loss(raw, y):
        z = (y / raw[0]) ** raw[1]
        return -jnp.log(raw[1] / y * z / (1 + z) ** 2)

    return loss, hours * np.exp(random.logistic(size=len(a)) / shape), (hours, shape)


@case
def intersection_over_union(random, a, b, c):
    start, end = 100 + 300 * a, 250 + 300 * a + 200 * b

    def loss(raw, y):
        overlap = jnp.maximum(jnp.minimum(raw[1], y[1]) - jnp.maximum(raw[0], y[0]), 0)
        return 1 - overlap / (jnp.maximum(raw[1], y[1]) - jnp.minimum(raw[0], y[0]))

    return loss, np.stack([start, end], 1) + random.normal(0, 12, (len(a), 2)), (start, end)


@case
def growing_degree_days(random, a, b, c):
    base, temperature = 2 + 12 * a, random.uniform(0, 25, (len(a), 10))

    def degree_days(base, temperature):
        return jnp.maximum(temperature - base, 0).sum(-1)

    y = {
        "days": temperature,
        "growth": np.asarray(degree_days(base[:, None], temperature)) + random.normal(0, 6, len(a)),
    }
    return lambda raw, y: (degree_days(raw, y["days"]) - y["growth"]) ** 2, y, base


@case
def zero_truncated_poisson(random, a, b, c):
    rate = 0.2 + 6 * a * c
    count = stats.poisson.ppf(random.uniform(np.exp(-rate), 1), rate).clip(1)
    return lambda raw, y: raw - y * jnp.log(raw) + jnp.log(1 - jnp.exp(-raw)), count, rate


@case
def instrumented_effect(random, a, b, c):
    effect, nudge, confounder = -40 + 200 * a, random.normal(size=len(a)), random.normal(size=len(a))
    dose = 0.8 * nudge + 0.5 * confounder
    y = {"predicted": 0.8 * nudge, "outcome": 300 * b + effect * dose + 20 * confounder}
    return lambda raw, y: (y["outcome"] - raw[0] - raw[1] * y["predicted"]) ** 2, y, (300 * b, effect)
