"""Reads the text in a picture with RapidOCR. Nothing here knows of upfold.

pip install rapidocr
upfold exec examples/read_text.py page.png
"""

import sys
import time

from rapidocr import RapidOCR

engine = RapidOCR(params={"Global.log_level": "error"})
for picture in sys.argv[1:]:
    start = time.perf_counter()
    print(*engine(picture).txts or (), sep="\n")
    print(f"{picture}: {time.perf_counter() - start:.2f} s", file=sys.stderr)
