from vision import IMAGE_TASKS, assert_plain, tiny_processor, tiny_vlm

from rollout import RolloutManager


def test_workers_see_the_images_and_the_processors_options():
    processor, options = tiny_processor(), {"do_image_splitting": False}
    model = tiny_vlm(processor)
    with RolloutManager.from_pretrained(
        model, "ray", workers=1, processor=processor, processor_kwargs=options
    ) as manager:
        for task, group in zip(IMAGE_TASKS, manager.generate(IMAGE_TASKS, 2, seed=0), strict=True):
            for t in group:
                assert_plain(model, manager.processor, task.prompt, t, **options)
