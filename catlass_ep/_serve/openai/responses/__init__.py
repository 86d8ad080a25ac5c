"""/v1/responses, without stored state: each request brings its whole conversation."""
