"""Where requests go: routing, replicas, connections and the embedded engine's supervisor."""
