"""The model test: random changes and failures against the real engine, judged by a model of the promises."""
