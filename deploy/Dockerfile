# In the checkout: docker build -f deploy/Dockerfile -t fmx . && docker run -e FMX_API_KEY -p 8000:8000 fmx
FROM python:3.13-slim
COPY pyproject.toml README.md LICENSE /src/
COPY fmx /src/fmx
RUN pip install --no-cache-dir "/src[cpu,serve]"
ARG MODEL=artifacts/model.fast.onnx
COPY --chown=nobody $MODEL /models/model.onnx
USER nobody
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/v2/health/ready')"]
CMD ["fmx", "serve", "-m", "/models/model.onnx", "--host", "0.0.0.0"]
