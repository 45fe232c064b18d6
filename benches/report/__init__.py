"""Takes the measurements behind the docs, stores them in benches/results, and draws the docs' tables and charts.

A page asks for a block with a pair of lines:

    <!-- drawn: speed.headline -->
    <!-- /drawn -->

The name is that of a function in this package. It takes the `Results` and yields paragraphs of Markdown and `Chart`s.
"""
