- id: memsafe-check
  name: memsafe check
  description: Finds code that starts DataLoader workers without a __main__ guard.
  entry: memsafe check
  language: python
  types: [python]
  # pre-commit hands this to pip. The checker needs only the standard library, and torch takes gigabytes.
  additional_dependencies: ["--no-deps"]
