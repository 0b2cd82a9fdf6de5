"""`mode='ray'`: a driver's handles on models and samplers that live in Ray actors. Local mode never imports it."""
