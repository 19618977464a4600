"""Three pipelines, each of which hands a file from one stage to the next and brings a result back."""

from pathlib import Path

from ensemble import AppManager, Pipeline, Stage, Task

pipelines = []
for letter in "aer":
    pick = Task(
        name="pick",
        executable=f"grep -o {letter} words.txt > found.txt",
        link_input_data=["$SHARED/words.txt"],
    )
    count = Task(
        name="count",
        executable="wc -l < found.txt > count.txt",
        copy_input_data=[f"$Pipeline_letter_{letter}_Stage_first_Task_pick/found.txt"],
        download_output_data=[f"count.txt > counts/{letter}.txt"],
    )
    pipelines.append(Pipeline(f"letter_{letter}", [Stage("first", pick), Stage("second", count)]))

manager = AppManager(on_failure="abort")
manager.shared_data = [Path(__file__).resolve().parent / "words.txt"]
manager.workflow = pipelines
manager.run()
for file in sorted(Path("counts").iterdir()):
    print(file.stem, file.read_text().strip())
