apiVersion: v2
name: nextpick
description: Workers and the periodic trainer of nextpick, on a Kafka cluster that you already have
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
