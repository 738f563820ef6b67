"""What a host has, and how busy it is: its devices, processes, memory and network."""
