FROM python:3.14-slim
RUN pip install --no-cache-dir onnxruntime pillow
COPY detect.py model.onnx /app/
ENV ORT_DISABLE_TELEMETRY=1
USER nobody
ENTRYPOINT ["python", "/app/detect.py", "/app/model.onnx"]
