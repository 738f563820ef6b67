"""Lays out the page's charts, one to a file. charts.html draws them.

Places are shares of a plot's width and height. Shapes stretch with the window, and words do not.
"""
