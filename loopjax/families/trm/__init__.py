"""TRM (Jolicoeur-Martineau 2025) and HRM (Wang et al. 2025)."""
