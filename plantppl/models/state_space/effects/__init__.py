"""The trial effects of `StateSpace`: a linear mixed model whose effects are curves over age.

    value[i, t] = basis[t] . (intercept + sum of factor effects[i] + spatial surface[i] + plant[i]) + noise[i, t]

`design` builds the terms, `covariance` their priors, `equations` solves the mixed model equations, `reml` learns the
variances, and `component` adds the result to the estimates of the structured model.
"""
