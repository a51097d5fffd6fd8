"""CTranslate2, in a process of its own because the environment picks its matmul library.

It answers each line of JSON, prompts as token strings and a count, with the ids and the seconds.
Without a count, it answers with the log probabilities of each prompt's tokens after the first.
"""

import json
import sys
import time

import ctranslate2

if __name__ == "__main__":
    folder, compute_type, threads = sys.argv[1:]
    generator = ctranslate2.Generator(folder, compute_type=compute_type, intra_threads=int(threads))
    for line in sys.stdin:
        prompts, count = json.loads(line)
        if count is None:
            scores = generator.score_batch(prompts, max_batch_size=1, max_input_length=0)
            print(json.dumps([score.log_probs for score in scores]), flush=True)
            continue
        start = time.perf_counter()
        # Without the prompt in the result, it reads the prompt in one pass.
        results = generator.generate_batch(
            prompts, max_length=count, min_length=count, include_prompt_in_result=False
        )
        seconds = time.perf_counter() - start
        print(json.dumps([[result.sequences_ids[0] for result in results], seconds]), flush=True)
