# A model prompted with definitions and examples. Nothing is trained.
kind: llm
method: few-shot
base: meta-llama/Llama-3.1-8B-Instruct
chat: true
