"""More cases for `field_losses`: awkward domains, extreme units, bare probabilities and many outputs."""

import jax
import jax.numpy as jnp
import numpy as np
from field_losses import case, coin, log_loss, normal_nll
from jax.nn import sigmoid, softplus
from jax.scipy.special import gammaln, ndtr
from scipy import special, stats


@case
def flood_peaks(random, a, b, c):
    def gev(raw, y):
        t = 1 + raw[2] * (y - raw[0]) / raw[1]
        return jnp.log(raw[1]) + (1 + 1 / raw[2]) * jnp.log(t) + t ** (-1 / raw[2])

    place, scale, shape = 800 + 900 * a, 120 + 200 * b, 0.2 + 0 * c
    return gev, stats.genextreme.rvs(-shape, place, scale, random_state=random), (place, scale, shape)


@case
def shifted_reaction_time(random, a, b, c):
    shift, mean = 150 + 200 * a, 4.5 + b
    y = shift + np.exp(random.normal(mean, 0.4))
    return lambda raw, y: normal_nll(jnp.log(y - raw[0]), raw[1], 0.4) + jnp.log(y - raw[0]), y, (shift, mean)


@case
def wavelength_in_band(random, a, b, c):
    centre = 1535 + 20 * a + 5 * b
    y = {"power": np.sqrt((centre - 1530) / (1565 - centre)) * np.exp(random.normal(0, 0.15, len(a)))}
    return lambda raw, y: jnp.log(y["power"] / jnp.sqrt((raw - 1530) / (1565 - raw))) ** 2, y, centre


@case
def relativistic_speed(random, a, b, c):
    speed = 2.998e8 * (0.5 + 0.45 * a * (0.6 + 0.4 * b))
    y = 0.511 / np.sqrt(1 - (speed / 2.998e8) ** 2) * np.exp(random.normal(0, 0.04, len(a)))
    return lambda raw, y: (0.511 / jnp.sqrt(1 - (raw / 2.998e8) ** 2) - y) ** 2, y, speed


@case
def melting_curve(random, a, b, c):
    midpoint, kelvin = 325 + 20 * a + 8 * b, random.uniform(315, 365, len(a))
    y = {"folded": special.expit((midpoint - kelvin) / 2) + random.normal(0, 0.1, len(a)), "kelvin": kelvin}
    return lambda raw, y: (y["folded"] - sigmoid((raw - y["kelvin"]) / 2)) ** 2, y, midpoint


@case
def species_counts(random, a, b, c):
    loadings = random.normal(0, 1, (2, 40))
    rate = np.exp(0.5 + 2 * (a[:, None] - 0.4) * loadings[0] + (b[:, None] - 0.3) * loadings[1])
    return lambda raw, y: (raw - y * jnp.log(raw)).sum(), 1.0 * random.poisson(rate), rate


@case
def source_position(random, a, b, c):
    east, north, station = 4.5e5 + 4000 * a, 5.2e6 + 3000 * b, random.uniform(-8000, 12000, (2, len(a)))
    y = {"east": 4.5e5 + station[0], "north": 5.2e6 + station[1]}
    y["seconds"] = np.hypot(east - y["east"], north - y["north"]) / 5800 + random.normal(0, 0.05, len(a))
    return (
        lambda raw, y: (jnp.hypot(raw[0] - y["east"], raw[1] - y["north"]) / 5800 - y["seconds"]) ** 2,
        y,
        (east, north),
    )


@case
def wind_power_curve(random, a, b, c):
    def power(speed):
        return 2000 * jnp.clip((speed**3 - 27) / (12**3 - 27), 0, 1)

    speed = 4 + 7 * a + 2 * b
    return lambda raw, y: abs(power(raw) - y), np.asarray(power(speed + random.normal(0, 0.7, len(a)))), speed


@case
def erlang_blocking(random, a, b, c):
    def blocked(load):
        return jax.lax.fori_loop(1, 11, lambda n, b: load * b / (n + load * b), jnp.ones_like(load))

    load = 3 + 14 * a + 4 * b
    y = random.binomial(40, np.asarray(blocked(load))) / 40
    return lambda raw, y: log_loss(y, blocked(raw)), y, load


@case
def bare_cure_fraction(random, a, b, c):
    def mixture(raw, y):
        survival = jnp.exp(-raw[1] * y["days"])
        return -jnp.log(jnp.where(y["died"], (1 - raw[0]) * raw[1] * survival, raw[0] + (1 - raw[0]) * survival))

    cured, hazard = 0.05 + 0.8 * a, 0.001 + 0.01 * b
    days, end = np.where(coin(random, cured), np.inf, random.exponential(1 / hazard)), random.uniform(500, 3000, len(a))
    return mixture, {"days": np.minimum(days, end), "died": days < end}, (cured, hazard)


@case
def interval_score(random, a, b, c):
    def winkler(raw, y):
        return raw[1] - raw[0] + 20 * (jnp.maximum(raw[0] - y, 0) + jnp.maximum(y - raw[1], 0))

    mean, scale = 2e5 + 3e5 * a, 2e4 + 6e4 * b
    return winkler, random.normal(mean, scale), (mean - 1.645 * scale, mean + 1.645 * scale)


@case
def second_price_reserve(random, a, b, c):
    def revenue(raw, y):
        return -jnp.maximum(raw, y["second"]) * sigmoid((y["first"] - raw) / 0.05)

    value = 0.5 + 4 * a + b
    first = value * np.exp(random.normal(0, 0.15, len(a)))
    return revenue, {"first": first, "second": first * random.uniform(0.1, 0.7, len(a))}, 0.8 * value


@case
def rotation_quaternion(random, a, b, c):
    truth = np.stack([np.cos(2 * a), np.sin(2 * a) * np.cos(2 * b), np.sin(2 * a) * np.sin(2 * b), 0.3 * c], 1)
    y = (truth + random.normal(0, 0.1, truth.shape)) * random.choice([-1, 1], (len(a), 1))
    y /= np.linalg.norm(y, axis=1, keepdims=True)
    return lambda raw, y: 1 - (raw @ y) ** 2 / (raw @ raw), y, truth


@case
def skellam_margin(random, a, b, c):
    def skellam(raw, y):
        k = jnp.arange(12.0)
        home, away = k + jnp.maximum(y, 0), k + jnp.maximum(-y, 0)
        terms = home * jnp.log(raw[0]) + away * jnp.log(raw[1]) - gammaln(home + 1) - gammaln(away + 1)
        return raw[0] + raw[1] - jax.nn.logsumexp(terms)

    home, away = 0.5 + 3 * a, 0.4 + 2 * b
    return skellam, 1.0 * (random.poisson(home) - random.poisson(away)), (home, away)


@case
def triangular_estimate(random, a, b, c):
    mode = 12 + 40 * a + 15 * b
    y = random.triangular(10, mode, 90)
    return lambda raw, y: -jnp.log(jnp.where(y < raw, (y - 10) / (raw - 10), (90 - y) / (90 - raw))), y, mode


@case
def doubly_robust_policy(random, a, b, c):
    effect, treated = 400 * (a - 0.4) + 150 * (b - 0.3), coin(random, 0.2 + 0 * a)
    score = (1000 * c + treated * effect + random.normal(0, 100, len(a)) - 660) * (treated / 0.2 - (1 - treated) / 0.8)
    return lambda raw, y: -sigmoid(raw) * y, score, 20 * np.sign(effect)


@case
def lake_level_date(random, a, b, c):
    day = 2459000 + 60 * a + 20 * b
    seen = 2459000 + random.uniform(-10, 100, len(a))
    y = {"thawed": coin(random, special.expit((seen - day) / 5)), "seen": seen}
    return lambda raw, y: log_loss(y["thawed"], sigmoid((y["seen"] - raw) / 5)), y, day


@case
def many_labels(random, a, b, c):
    loadings = random.normal(0, 2, (2, 48))
    chance = special.expit((a[:, None] - 0.4) * 2 * loadings[0] + (b[:, None] - 0.3) * loadings[1] - 1)
    return lambda raw, y: log_loss(y, raw).sum(), 1.0 * (random.random(chance.shape) < chance), chance


@case
def microbiome_shares(random, a, b, c):
    def dirichlet(raw, y):
        return gammaln(raw).sum() - gammaln(raw.sum()) - ((raw - 1) * jnp.log(y)).sum()

    loadings = random.normal(0, 1, (2, 36))
    concentration = np.exp(1 + 1.5 * (a[:, None] - 0.4) * loadings[0] + (b[:, None] - 0.3) * loadings[1] / 2)
    amounts = random.gamma(concentration)
    return dirichlet, amounts / amounts.sum(1, keepdims=True), concentration


@case
def thermistor_kelvin(random, a, b, c):
    kelvin = 270 + 60 * a + 20 * b
    y = 1e4 * np.exp(3950 * (1 / kelvin - 1 / 298.15)) * np.exp(random.normal(0, 0.1, len(a)))
    return lambda raw, y: (1e4 * jnp.exp(3950 * (1 / raw - 1 / 298.15)) / y - 1) ** 2, y, kelvin


@case
def refraction_index(random, a, b, c):
    index, incident = 1.3 + 0.5 * a + 0.2 * b, random.uniform(0.3, 1.3, len(a))
    y = {"refracted": np.arcsin(np.sin(incident) / index) + random.normal(0, 0.02, len(a)), "incident": incident}
    return lambda raw, y: (jnp.arcsin(jnp.sin(y["incident"]) / raw) - y["refracted"]) ** 2, y, index


@case
def dissociation_constant(random, a, b, c):
    constant, molar = 1e-9 * 10 ** (2.5 * a + 0.5 * b), 10 ** random.uniform(-9.5, -6, len(a))
    y = {"bound": molar / (molar + constant) + random.normal(0, 0.06, len(a)), "molar": molar}
    return lambda raw, y: (y["molar"] / (y["molar"] + raw) - y["bound"]) ** 2, y, constant


@case
def planet_mass(random, a, b, c):
    mass, radius = 6e24 * (0.3 + 4 * a + b), random.uniform(1e7, 5e7, len(a))
    y = {"speed": np.sqrt(6.674e-11 * mass / radius) * np.exp(random.normal(0, 0.05, len(a))), "radius": radius}
    return lambda raw, y: (jnp.sqrt(6.674e-11 * raw / y["radius"]) - y["speed"]) ** 2, y, mass


@case
def annuity_rate(random, a, b, c):
    rate, months = 0.002 + 0.012 * a + 0.004 * b, random.choice([36.0, 120, 360], len(a))
    payment = 1e5 * rate / (1 - (1 + rate) ** -months) + random.normal(0, 40, len(a))
    y = {"payment": payment, "months": months}
    return lambda raw, y: (1e5 * raw / (1 - (1 + raw) ** -y["months"]) - y["payment"]) ** 2, y, rate


@case
def copula_dependence(random, a, b, c):
    def clayton(raw, y):
        return -jnp.log1p(raw) + (1 + raw) * jnp.log(y).sum() + (2 + 1 / raw) * jnp.log((y**-raw).sum() - 1)

    strength = 0.3 + 8 * a * (0.4 + b)
    frailty = random.gamma(1 / strength) + 1e-30
    y = (1 + random.exponential(size=(2, len(a))) / frailty) ** (-1 / strength)
    return clayton, y.T, strength


@case
def tobit_spending(random, a, b, c):
    def tobit(raw, y):
        return jnp.where(y > 0, normal_nll(y, raw[0], raw[1]), -jnp.log(ndtr(-raw[0] / raw[1])))

    mean, scale = -800 + 4000 * a, 400 + 900 * b
    return tobit, np.maximum(random.normal(mean, scale), 0), (mean, scale)


@case
def bass_adoption(random, a, b, c):
    def adopted(raw, years):
        decay = jnp.exp(-(raw[0] + raw[1]) * years)
        return (1 - decay) / (1 + raw[1] / raw[0] * decay)

    truth, years = (0.005 + 0.06 * a, 0.2 + 0.5 * b), random.uniform(1, 12, len(a))
    y = {"share": np.asarray(adopted(truth, years)) + random.normal(0, 0.04, len(a)), "years": years}
    return lambda raw, y: (adopted(raw, y["years"]) - y["share"]) ** 2, y, truth


@case
def ballistic_range(random, a, b, c):
    degrees, speed = 10 + 25 * a + 8 * b, random.uniform(200, 400, len(a))
    y = {"metres": speed**2 * np.sin(np.radians(2 * degrees)) / 9.81 + random.normal(0, 300, len(a)), "speed": speed}
    return lambda raw, y: abs(y["speed"] ** 2 * jnp.sin(jnp.radians(2 * raw)) / 9.81 - y["metres"]), y, degrees


@case
def absorption_line(random, a, b, c):
    centre, grid = 656.1 + 0.3 * a + 0.1 * b, np.linspace(655.8, 656.8, 12)
    y = 1 - 0.6 * np.exp(-(((grid - centre[:, None]) / 0.12) ** 2) / 2) + random.normal(0, 0.1, (len(a), 12))
    return lambda raw, y: ((1 - 0.6 * jnp.exp(-(((grid - raw) / 0.12) ** 2) / 2) - y) ** 2).sum(), y, centre


@case
def mark_recapture(random, a, b, c):
    def hypergeometric(raw, y):
        def choose(n, k):
            return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)

        return choose(raw, 100.0) - choose(raw - 150, 100 - y)

    size = np.round(400 + 2500 * a * (0.5 + b))
    return hypergeometric, 1.0 * random.hypergeometric(150, size.astype(int) - 150, 100), size


@case
def haversine_position(random, a, b, c):
    def kilometres(raw, y):
        (north, east), (to_north, to_east) = jnp.radians(raw), jnp.radians(y)
        across = jnp.cos(north) * jnp.cos(to_north) * jnp.sin((east - to_east) / 2) ** 2
        return 12742 * jnp.arcsin(jnp.sqrt(jnp.sin((north - to_north) / 2) ** 2 + across))

    north, east = -45 + 30 * a, 165 + 40 * b
    y = np.stack([north, east], 1) + random.standard_t(3, (len(a), 2))
    y[:, 1] = (y[:, 1] + 180) % 360 - 180
    return kilometres, y, (north, east)


@case
def tiered_tariff(random, a, b, c):
    def bill(use):
        return 30 + 0.1 * use + 0.15 * jnp.maximum(use - 500, 0) + 0.2 * jnp.maximum(use - 1200, 0)

    use = 200 + 1500 * a + 400 * b
    return lambda raw, y: abs(bill(raw) - y) / y, np.asarray(bill(use * np.exp(random.normal(0, 0.1, len(a))))), use


@case
def bit_error_rate(random, a, b, c):
    def errors(decibels):
        return jax.scipy.special.erfc(jnp.sqrt(10 ** (decibels / 10))) / 2

    decibels = 1 + 7 * a + 2 * b
    y = random.binomial(10000, np.asarray(errors(decibels))) / 10000
    return lambda raw, y: log_loss(y, errors(raw)), y, decibels


@case
def event_timestamp(random, a, b, c):
    seconds = 1.7e9 + 86400 * (3 * a + b)
    y = {"seen": 1.7e9 + random.uniform(0, 4 * 86400, len(a))}
    y["happened"] = coin(random, special.expit((y["seen"] - seconds) / 14400))
    return lambda raw, y: softplus((1 - 2 * y["happened"]) * (y["seen"] - raw) / 14400), y, seconds


@case
def ion_mass(random, a, b, c):
    mass, volts = 1.66e-27 * (20 + 200 * a + 50 * b), random.uniform(5e3, 2e4, len(a))
    y = {"microseconds": 1e6 * np.sqrt(mass / 3.2e-19 / volts) + random.normal(0, 0.3, len(a)), "volts": volts}
    return lambda raw, y: (1e6 * jnp.sqrt(raw / 3.2e-19 / y["volts"]) - y["microseconds"]) ** 2, y, mass


@case
def cross_section(random, a, b, c):
    area, flux = 1e-28 * (1 + 8 * a + 2 * b), random.uniform(1e28, 5e28, len(a))
    y = {"count": 1.0 * random.poisson(area * flux), "flux": flux}
    return lambda raw, y: raw * y["flux"] - y["count"] * jnp.log(raw * y["flux"]), y, area


@case
def dopant_density(random, a, b, c):
    density = 1e21 * 10 ** (1.5 * a + 0.5 * b)
    y = 1 / (1.6e-19 * 0.14 * density) * np.exp(random.normal(0, 0.2, len(a)))
    return lambda raw, y: jnp.log(y * 1.6e-19 * 0.14 * raw) ** 2, y, density


@case
def activation_joules(random, a, b, c):
    energy, kelvin = 1e-20 * (1 + 2 * a + b), random.uniform(400, 900, len(a))
    y = {"share": np.exp(-energy / 1.38e-23 / kelvin) + random.normal(0, 0.02, len(a)), "kelvin": kelvin}
    return lambda raw, y: (jnp.exp(-raw / 1.38e-23 / y["kelvin"]) - y["share"]) ** 2, y, energy


@case
def bare_zero_inflation(random, a, b, c):
    absent, rate = 0.02 + 0.8 * a, 1.5 + 8 * b
    y = (1 - coin(random, absent)) * random.poisson(rate)

    def loss(raw, y):
        count = jnp.exp(y * jnp.log(raw[1]) - raw[1] - gammaln(y + 1))
        return -jnp.log(raw[0] * (y == 0) + (1 - raw[0]) * count)

    return loss, y, (absent, rate)


@case
def false_discovery_share(random, a, b, c):
    share = 0.02 + 0.9 * a * (0.3 + 0.7 * b)
    y = random.normal(3 * coin(random, share))
    return lambda raw, y: -jnp.log((1 - raw) * jnp.exp(-(y**2) / 2) + raw * jnp.exp(-((y - 3) ** 2) / 2)), y, share
