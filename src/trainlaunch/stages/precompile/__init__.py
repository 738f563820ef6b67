"""`neuron_precompile`: a trial run that collects graphs, and then their compilation."""
