"""A Celery task that cannot send twice, however often Celery runs it."""

import json
import os
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from celery import Celery

PACELINE = os.environ.get("PACELINE_URL", "http://127.0.0.1:8090")
app = Celery("tasks", broker=os.environ.get("CELERY_BROKER_URL"))


@app.task(acks_late=True, autoretry_for=(OSError,), retry_backoff=True, max_retries=20)
def send_sms(order: str, to: str, text: str) -> str:
    body = json.dumps({"to": to, "text": text, "externalId": order}).encode()
    headers = {
        "Content-Type": "application/json",
        "X-API-Key": os.environ["YCLOUD_API_KEY"],
        "Idempotency-Key": f"shipped-{order}",  # the same in every run
    }
    try:
        urlopen(Request(f"{PACELINE}/v2/sms", body, headers), timeout=120).close()
    except HTTPError as error:
        outcome = error.headers.get("Paceline-Outcome", "unknown")
        if outcome == "not-sent" or error.code in (409, 429):
            raise  # safe to run again
        return outcome  # "refused", or "unknown": it may have arrived
    return "sent"
