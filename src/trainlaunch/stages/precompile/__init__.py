"""With `neuron_precompile`, a trial run collects the graphs, which are then compiled."""
