"""Race no balancing, vLLM's EPLB, UltraEP's method and ours, on recorded loads. Every time is modelled."""
