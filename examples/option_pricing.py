"""Prices a DataFrame of European options with Black-Scholes, and finds their Greeks. It needs pandas."""

import math

import numpy as np
import pandas as pd

import gompute_py as g


def normal_cdf(x):
    return 0.5 * math.erfc(-x / math.sqrt(2))


@g.map
def black_scholes(strike: g.f64, years: g.f64, volatility: g.f64, *, spot: float, rate: float):
    spread = volatility * math.sqrt(years)
    d1 = (math.log(spot / strike) + rate * years) / spread + spread / 2
    discounted = strike * math.exp(-rate * years)
    call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
    return call, call - spot + discounted  # the put, by parity


@g.sum
def book_value(strike, years, volatility, calls_held, *, spot: float, rate: float):
    """One pass over the book, with no array of prices."""
    call, _ = black_scholes(strike, years, volatility, spot=spot, rate=rate)
    return calls_held * call


def call_price(strike, years, volatility, *, spot: float, rate: float):
    return black_scholes(strike, years, volatility, spot=spot, rate=rate)[0]


# The Greeks are derivatives of the price. One pass gives four of them, and gamma is a second derivative.
greeks = g.grad(call_price, ("spot", "volatility", "years", "rate"))
gamma = g.grad(g.grad(call_price, "spot"), "spot")
price_and_vega = g.grad(call_price, "volatility", with_value=True)


@g.map
def implied_volatility(strike, years, quote, *, spot: float, rate: float):
    """Newton's method, with a slope that nobody had to derive."""
    volatility = 0.5
    for _ in range(50):
        price, vega = price_and_vega(strike, years, volatility, spot=spot, rate=rate)
        if abs(price - quote) < 1e-10:
            return volatility
        volatility -= (price - quote) / vega
    return math.nan


book = pd.DataFrame({"strike": np.linspace(80, 120, 5), "years": 1.0, "volatility": 0.2, "held": 10})
terms = book.strike, book.years, book.volatility
with g.AutoKernel(black_scholes) as price:
    book["call"], book["put"] = price(*terms, spot=100, rate=0.05)
market = {"spot": 100, "rate": 0.05}
book["delta"], book["vega"], by_years, book["rho"] = greeks(*terms, **market)
book["theta"], book["gamma"] = -by_years, gamma(*terms, **market)
book["implied"] = implied_volatility(book.strike, book.years, book.call, **market)
print(book.round(4).to_string(index=False))
for spot in (90, 100, 110):
    print(f"at {spot}, the calls are worth {book_value(*terms, book.held, spot=spot, rate=0.05):.2f}")
