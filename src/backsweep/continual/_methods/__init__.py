"""The methods: EWC, MAS and SI on one quadratic penalty, A-GEM, and their checkpoint format."""
