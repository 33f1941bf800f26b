"""Each command's work, put together from the other packages. Only this one sees a whole config."""
