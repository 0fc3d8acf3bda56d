"""Runs as pages: the live one of `guard serve`, and the saved one of `guard report`.

Both get their charts from `charts`, which reads a `timeline` of thinned `curves`, and share
`templates/` and `static/style.css`. The browser draws the live page's charts, and `plots` the
report's. `app` has the routes, `access` decides who may ask, and `server` listens.
"""
