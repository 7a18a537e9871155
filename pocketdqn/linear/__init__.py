"""Linear agents on the ball and paddle positions: Sarsa with tile coding or radial basis functions, and REINFORCE."""
