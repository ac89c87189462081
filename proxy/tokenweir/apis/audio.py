"""Speech and transcription."""

from tokenweir.apis.base import Api


class Audio(Api):
    endpoint = "audio"
    paths = ("/audio/speech", "/audio/transcriptions", "/audio/translations", "/tts")
    takes_uploads = True
    replies_in_json = caches_prompts = False
